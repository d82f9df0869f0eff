"""A run's teacher: whether it suits the policy, and how the loop reaches it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

from sgpo_core.config.teacher import TeacherSettings
from sgpo_core.errors import InputError
from sgpo_core.rl.teaching import Teaching
from sgpo_core.rollout.server_teacher import ServerTeacher
from sgpo_core.stages.keys import KeyedBy, but_for
from sgpo_core.stages.model_source import ModelSource


@dataclass(frozen=True, eq=False)
class Teacher:
    model: ModelSource
    settings: Annotated[TeacherSettings, KeyedBy(lambda own: but_for(own, "model", "server"))]

    @property
    def server(self) -> ServerTeacher | None:
        url = self.settings.server
        return ServerTeacher(url, str(self.model.folder), self.model.repository, self.model.vocabulary) if url else None

    @property
    def teaching(self) -> Teaching:
        own = Teaching(self.settings.problems == "all", self.model.vocabulary)
        if not self.server:
            return own
        from sgpo_core.training.packing import with_lessons  # It needs torch, which a cached run does without.

        return replace(own, scored=partial(with_lessons, teacher=self.server.lessons))

    def learners_folder(self) -> str | None:
        """A server has its own copy of the weights, so then none are downloaded."""
        return None if self.server else self.model.with_weights()

    def require_reachable(self, longest_sequence: int) -> None:
        if self.server:
            self.server.check(longest_sequence)
        self.learners_folder()

    def require_suits(self, policy: ModelSource, longest_sequence: int) -> None:
        name = f"teacher.model = {self.model.name}"
        if self.model.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise InputError(
                f"{name} has another tokenizer than {policy.name}, so it cannot score its tokens. "
                "`sgpo distill` teaches through text, whatever the tokenizers."
            )
        if (context := self.model.context) and context < longest_sequence:
            raise InputError(
                f"{name} reads {context} tokens, and a prompt with its answer may have {longest_sequence}. "
                "Set a data.max_prompt_tokens that leaves room for sampling.max_tokens."
            )
