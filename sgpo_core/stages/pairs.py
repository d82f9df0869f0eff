"""The stages that turn prompts and answers into a model's own tokens, for supervised training."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.data import Source
from sgpo_core.config.prompt import PromptSettings
from sgpo_core.episodes.spec import EnvironmentSpec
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
    def read(self) -> ProblemSet:
        """With prompts."""

    def settings(self) -> dict[str, Any]:
        prompt, stop = self.prompt.identity(), tuple(self.model.stop_tokens(self.stop))[:1]
        return {"prompt": prompt, "stop": stop, "data": {"max_prompt_tokens": self.max_prompt_tokens}}

    def build(self, folder: Path) -> dict[str, Any]:
        model, found = self.model, self.read()
        # Text that only looks like a special token stays text.
        answers = found.problems["answer"].to_list()
        encoded = model.tokenizer(answers, add_special_tokens=False, split_special_tokens=True, verbose=False)
        end = self._end_of_answer()
        pairs = found.problems.with_columns(answer_ids=pl.Series([[*ids, end] for ids in encoded["input_ids"]]))
        model.require_embeddings(pairs.select(pl.concat_list("prompt_ids", "answer_ids").list.max().max()).item())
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
        tokenizer, known = self.model.tokenizer, self.model.stop_ids(self.stop)
        for token in self.model.stop_tokens(self.stop).values():
            return token
        return known[0] if tokenizer.eos_token_id is None else int(tokenizer.eos_token_id)


@dataclass(frozen=True, eq=False)
class FilePairsStage(PairsStage):
    source: Source
    held_out: Sequence[Outcome[ProblemsStage]]
    environment: EnvironmentSpec
    """Its tools are in the prompts."""

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({"tools": tools} if (tools := self.environment.prompt_identity()) else {})

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return self.held_out

    def inputs(self) -> dict[str, Any]:
        benchmarks = sorted(benchmark.facts["texts"] for benchmark in self.held_out)
        own = {"data": fingerprint(self.source, 0), "model": self.model.identity, "benchmarks": benchmarks}
        return super().inputs() | own

    def read(self) -> ProblemSet:
        found = load_pairs(self.source, self.prompt)
        texts = [text for benchmark in self.after for text in all_texts(benchmark.artifact.path)]
        leaked = found.problems["problem_id"].is_in(find_overlap(found.problems, texts))
        if leaked.all():
            raise InputError(f"Every prompt of {self.source.path} is in a benchmark. data.keep_overlap=true allows it.")
        pairs, dropped = drop(found.problems, found.dropped, leaked, "in a benchmark")
        note = f"The answers are in {', '.join(found.columns['answer'])}."
        found = replace(found, problems=pairs, dropped=dropped, notes=(*found.notes, note))
        return with_prompts(found, self.model.tokenizer, self.prompt, self.max_prompt_tokens, self.environment.schemas)


@dataclass(frozen=True, eq=False)
class StudentPairsStage(PairsStage):
    """From a teacher's text, since the student may have another tokenizer."""

    answers: Outcome[AnswersStage]

    @property
    def after(self) -> Sequence[Outcome[Stage]]:
        return [self.answers]

    def inputs(self) -> dict[str, Any]:
        others = [prompt.identity() for prompt in self._prompts.values()][1:]
        own = {"answers": self.answers.key, "model": self.model.identity}
        return super().inputs() | own | ({"prompts": others} if others else {})

    def read(self) -> ProblemSet:
        answers = pl.read_parquet(self.answers.artifact.path / ANSWERS, glob=False)
        whole, parts = ProblemSet(answers, pl.DataFrame(schema=problem_set.DROPPED), len(answers)), []
        for name, prompt in self._prompts.items():
            rows = answers.filter(source=name) if len(self._prompts) > 1 else answers
            parts.append(
                with_prompts(replace(whole, problems=rows), self.model.tokenizer, prompt, self.max_prompt_tokens)
            )
        problems, dropped = pl.concat(part.problems for part in parts), pl.concat(part.dropped for part in parts)
        warnings = tuple(dict.fromkeys(warning for part in parts for warning in part.warnings))
        return replace(whole, problems=problems, dropped=dropped, warnings=warnings)

    @property
    def _prompts(self) -> dict[str, PromptSettings]:
        return {name: stage.needs.prompt for name, stage in self.answers.stage.samples.stage.problems.sources.items()}
