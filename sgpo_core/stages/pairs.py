"""The stages that turn prompts and answers into a model's own tokens, for supervised training."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.data import PromptSettings, Source
from sgpo_core.errors import InputError
from sgpo_core.problems import ProblemSet, find_overlap, fingerprint, load_pairs, problem_set, with_prompts
from sgpo_core.problems.problem_set import drop
from sgpo_core.stages.grades import ANSWERS, AnswersStage
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.problems import DROPPED, READER_VERSION, ProblemsStage, ReadingStage, all_texts
from sgpo_core.stages.stage import Outcome, Stage
from sgpo_core.store.digests import table_digest

PAIRS = "pairs.parquet"


@dataclass(frozen=True, eq=False)
class PairsStage(ReadingStage):
    kind = "pairs"

    model: ModelSource
    prompt: PromptSettings
    stop: tuple[str, ...]
    max_prompt_tokens: int

    @abstractmethod
    def read(self) -> ProblemSet: ...

    def settings(self) -> dict[str, Any]:
        prompt = self.prompt.model_dump(mode="json", exclude_none=True)
        return {"prompt": prompt, "stop": self.stop[:1], "data": {"max_prompt_tokens": self.max_prompt_tokens}}

    def build(self, folder: Path) -> dict[str, Any]:
        model = self.model
        found = with_prompts(self.read(), model.tokenizer, self.prompt, self.max_prompt_tokens)
        # Text that only looks like a special token stays text.
        answers = found.problems["answer"].to_list()
        encoded = model.tokenizer(answers, add_special_tokens=False, split_special_tokens=True, verbose=False)
        end = self._end_of_answer()
        pairs = found.problems.with_columns(answer_ids=pl.Series([[*ids, end] for ids in encoded["input_ids"]]))
        length = pairs["prompt_ids"].list.len() + pairs["answer_ids"].list.len()
        pairs, dropped = drop(pairs, found.dropped, length > (model.context or max(length)), "pair too long")
        if pairs.is_empty():
            raise InputError(f"{self.name}: no prompt fits the model's {model.context} tokens with its answer.")
        found = replace(found, problems=pairs.sort("problem_id", "answer", "history"), dropped=dropped)
        found.problems.write_parquet(folder / PAIRS)
        dropped.write_parquet(folder / DROPPED)
        pairs_digest = table_digest(found.problems, "prompt_ids", "answer_ids")
        return found.facts() | {"pairs": pairs_digest, "reader": READER_VERSION}

    def _end_of_answer(self) -> int:
        """The recipe's own stop token, where a base model's EOS is not the end of a chat's turn."""
        tokenizer, stop = self.model.tokenizer, self.stop
        known = self.model.stop_ids(stop)
        if stop:
            return int(tokenizer.encode(stop[0], add_special_tokens=False)[0])
        return known[0] if tokenizer.eos_token_id is None else int(tokenizer.eos_token_id)


@dataclass(frozen=True, eq=False)
class FilePairsStage(PairsStage):
    source: Source
    held_out: Sequence[Outcome[ProblemsStage]]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return self.held_out

    def inputs(self) -> dict[str, Any]:
        benchmarks = sorted(benchmark.facts["texts"] for benchmark in self.held_out)
        own = {"data": fingerprint(self.source, 0), "model": self.model.identity, "benchmarks": benchmarks}
        return super().inputs() | own

    def read(self) -> ProblemSet:
        found = load_pairs(self.source)
        texts = [text for benchmark in self.after for text in all_texts(benchmark.artifact.path)]
        leaked = found.problems["problem_id"].is_in(find_overlap(found.problems, texts))
        if leaked.all():
            raise InputError(f"Every prompt of {self.source.path} is in a benchmark. data.keep_overlap=true allows it.")
        pairs, dropped = drop(found.problems, found.dropped, leaked, "in a benchmark")
        note = f"The answers are in {', '.join(found.columns['answer'])}."
        return replace(found, problems=pairs, dropped=dropped, notes=(*found.notes, note))


@dataclass(frozen=True, eq=False)
class StudentPairsStage(PairsStage):
    """From a teacher's text, since the student may have another tokenizer."""

    answers: Outcome[AnswersStage]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.answers]

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"answers": self.answers.key, "model": self.model.identity}

    def read(self) -> ProblemSet:
        answers = pl.read_parquet(self.answers.artifact.path / ANSWERS, glob=False)
        return ProblemSet(answers, pl.DataFrame(schema=problem_set.DROPPED), len(answers))
