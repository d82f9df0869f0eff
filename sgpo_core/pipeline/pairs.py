"""The stages that turn prompts and answers into a model's own tokens, for supervised training."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from sgpo_core.config.data import PromptSettings, Source
from sgpo_core.errors import InputError
from sgpo_core.pipeline.problems import DROPPED, all_texts
from sgpo_core.pipeline.run import Run
from sgpo_core.pipeline.stage import Outcome, Stage
from sgpo_core.problems import ProblemSet, find_overlap, fingerprint, load_pairs, with_prompts
from sgpo_core.problems.problem_set import drop
from sgpo_core.store.digests import table_digest

PAIRS = "pairs.parquet"


class PairsStage(Stage):
    kind = "pairs"

    def __init__(self, run: Run, name: str, after: Sequence[Outcome], prompt: PromptSettings) -> None:
        super().__init__(run, name, after)
        self._prompt = prompt

    @abstractmethod
    def read(self) -> ProblemSet: ...

    def settings(self) -> dict[str, Any]:
        prompt = self._prompt.model_dump(mode="json", exclude_none=True)
        room = {"max_prompt_tokens": self.run.prompt_room(0, "a pair")}
        return {"prompt": prompt, "stop": self.run.settings.sampling.stop[:1], "data": room}

    def build(self, folder: Path) -> dict[str, Any]:
        model, context = self.run.model, self.run.prompt_room(0, "a pair")
        found = with_prompts(self.read(), model.tokenizer, self._prompt, context)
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
        return found.facts() | {"pairs": table_digest(found.problems, "prompt_ids", "answer_ids")}

    def _end_of_answer(self) -> int:
        """The recipe's own stop token, where a base model's EOS is not the end of a chat's turn."""
        tokenizer, stop = self.run.model.tokenizer, self.run.settings.sampling.stop
        known = self.run.model.stop_ids(stop)
        if stop:
            return int(tokenizer.encode(stop[0], add_special_tokens=False)[0])
        return known[0] if tokenizer.eos_token_id is None else int(tokenizer.eos_token_id)


class FilePairsStage(PairsStage):
    def __init__(self, run: Run, name: str, source: Source, prompt: PromptSettings, held_out: list[Outcome]) -> None:
        super().__init__(run, name, held_out, prompt)
        self._source = source

    def inputs(self) -> dict[str, Any]:
        benchmarks = sorted(benchmark.facts["texts"] for benchmark in self.after)
        return {"data": fingerprint(self._source, 0), "model": self.run.model.identity, "benchmarks": benchmarks}

    def read(self) -> ProblemSet:
        found = load_pairs(self._source)
        texts = [text for benchmark in self.after for text in all_texts(benchmark.artifact.path)]
        leaked = found.problems["problem_id"].is_in(find_overlap(found.problems, texts))
        if leaked.all():
            raise InputError(
                f"Every prompt of {self._source.path} is in a benchmark. data.keep_overlap=true allows it."
            )
        pairs, dropped = drop(found.problems, found.dropped, leaked, "in a benchmark")
        note = f"The answers are in {', '.join(found.columns['answer'])}."
        return replace(found, problems=pairs, dropped=dropped, notes=(*found.notes, note))
