"""The stages that turn prompts and answers into a model's own tokens, for supervised training."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import polars as pl

from sgpo_core.config.prompt import PromptSettings
from sgpo_core.episodes.spec import EnvironmentSpec
from sgpo_core.errors import InputError
from sgpo_core.problems import ProblemSet, find_overlap, load_pairs, problem_set, with_prompts
from sgpo_core.problems.problem_set import drop
from sgpo_core.stages.grades import ANSWERS
from sgpo_core.stages.keys import KeyedBy
from sgpo_core.stages.log import Log
from sgpo_core.stages.made import Made
from sgpo_core.stages.model_source import ModelSource
from sgpo_core.stages.overlap import texts_of
from sgpo_core.stages.problems import DROPPED, Data, all_texts, reading_notes
from sgpo_core.stages.stage import Facts, Stage
from sgpo_core.stages.subset import Subset
from sgpo_core.stages.workers import Workers
from sgpo_core.store.artifact import Artifact
from sgpo_core.store.digests import table_digest

PAIRS = "pairs.parquet"


@dataclass(frozen=True, eq=False)
class PairsStage(Stage):
    kind = "pairs"

    model: ModelSource
    stop: tuple[str, ...]
    max_prompt_tokens: int

    @abstractmethod
    def read(self) -> ProblemSet:
        """With prompts."""

    def notes(self, artifact: Artifact, name: str) -> Iterator[str]:
        return reading_notes(artifact, name)

    def build(self, folder: Path, workers: Workers, log: Log) -> Facts:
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
            raise InputError(f"{log.name}: no prompt fits the model's {model.context} tokens with its answer.")
        found = replace(found, problems=pairs.sort("problem_id", "answer", "history"), dropped=dropped)
        found.problems.write_parquet(folder / PAIRS)
        dropped.write_parquet(folder / DROPPED)
        pairs_digest = table_digest(found.problems, "prompt_ids", "answer_ids")
        return found.facts() | {"pairs": pairs_digest}

    def _end_of_answer(self) -> int:
        """The recipe's own stop token, where a base model's EOS is not the end of a chat's turn."""
        tokenizer, known = self.model.tokenizer, self.model.stop_ids(self.stop)
        for token in self.model.stop_tokens(self.stop).values():
            return token
        return known[0] if tokenizer.eos_token_id is None else int(tokenizer.eos_token_id)


@dataclass(frozen=True, eq=False)
class FilePairsStage(PairsStage):
    data: Data
    prompt: PromptSettings
    benchmarks: Annotated[tuple[Made, ...], KeyedBy(texts_of)]
    tools: Annotated[EnvironmentSpec, KeyedBy(EnvironmentSpec.prompt_identity)]

    def read(self) -> ProblemSet:
        found = load_pairs(self.data.source, self.prompt)
        texts = [text for benchmark in self.benchmarks for text in all_texts(benchmark.path)]
        leaked = found.problems["problem_id"].is_in(find_overlap(found.problems, texts))
        if leaked.all():
            raise InputError(
                f"Every prompt of {self.data.source.path} is in a benchmark. data.keep_overlap=true allows it."
            )
        pairs, dropped = drop(found.problems, found.dropped, leaked, "in a benchmark")
        note = f"The answers are in {', '.join(found.columns['answer'])}."
        found = replace(found, problems=pairs, dropped=dropped, notes=(*found.notes, note))
        return with_prompts(found, self.model.tokenizer, self.prompt, self.max_prompt_tokens, self.tools.schemas)


@dataclass(frozen=True, eq=False)
class StudentPairsStage(PairsStage):
    """From a teacher's text, since the student may have another tokenizer."""

    answers: Made
    prompts: Annotated[Subset, KeyedBy(lambda problems: [part.stage.needs.prompt for part in problems.parts])]
    """The teacher's problems, each of which is asked as its source asks it."""

    def read(self) -> ProblemSet:
        answers = (
            self.answers.table(ANSWERS).drop("source").join(self.prompts.frame["problem_id", "source"], "problem_id")
        )
        whole = ProblemSet(answers, pl.DataFrame(schema=problem_set.DROPPED), len(answers))
        parts = [
            with_prompts(
                replace(whole, problems=answers.filter(source=name)),
                self.model.tokenizer,
                part.stage.needs.prompt,
                self.max_prompt_tokens,
            )
            for name, part in self.prompts.sources.items()
        ]
        problems, dropped = pl.concat(part.problems for part in parts), pl.concat(part.dropped for part in parts)
        warnings = tuple(dict.fromkeys(warning for part in parts for warning in part.warnings))
        return replace(whole, problems=problems, dropped=dropped, warnings=warnings)
