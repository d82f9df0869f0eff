"""An exported model's README. Cards get published, so local files go by their names and digests, not their paths."""

import json
import re
from pathlib import PurePath
from typing import Any

from sgpo_core.commands.summary import summary_of
from sgpo_core.report.tables import Table, result_tables
from sgpo_core.stages.results import Results
from sgpo_core.store.upkeep import dotted
from sgpo_core.text import markdown_text

_SECTIONS = {"seed", "prompt", "sampling", "reward", "environment", "profile", "plan", "train", "eval"}
_RESULTS = ("no_signal", "scores", "gains", "moves", "curve", "rewards", "histogram", "sources", "plan", "ledger")
_FILES = re.compile(
    r"plan\.(strategy|table)|train\.critic|reward\.(verifier|model)|environment\.(tools|factory|\w*controllers)"
)
_PRIVATE = re.compile(r"reward\.(judge\.(url|key_variable)|sandbox\.(folders|command)|code\.(compile|run))")


def model_card(run: Results, what: str, best_step: int | None) -> str:
    settings, result = run.settings, summary_of(run)
    identity = next(iter(run.sources.values())).artifact.manifest.inputs["model"]
    # A model from the hub is known by its commit, and a folder by a shorter digest.
    repository = settings.model.partition("@")[0] if len(identity) == 40 else None
    library = "peft" if what == "adapter" else "transformers"
    header = [f"library_name: {library}", "pipeline_tag: text-generation", "tags: [sgpo, reinforcement-learning]"]
    header += [f"base_model: {json.dumps(repository)}"] if repository else []
    base, data = markdown_text(repository or PurePath(settings.model).name), markdown_text(", ".join(run.sources))
    introduction = f"# {base}, trained with sgpo\n\nReinforcement learning on {data}, with a verifier's rewards."
    if settings.train.lora_rank and what == "model":
        introduction += " LoRA adapters are merged into the weights."
    if best_step is not None:
        introduction += (
            f" These are the weights of step {best_step}, which had the best held-out score. Since it was chosen by "
            "that score, expect a little less on other problems. The tables' final model is a later one."
        )
    lineage = [("base model", identity), *((stage["name"], stage["key"]) for stage in result["stages"])]
    tables = [
        *(table for part in _RESULTS for table in result_tables({part: result.get(part)})),
        Table("Lineage", ("stage", "key"), lineage),
        _settings(run),
    ]
    return "\n\n".join(["\n".join(["---", *header, "---"]), introduction, *(table.markdown() for table in tables)])


def _settings(run: Results) -> Table:
    settings = run.settings
    values = settings.model_dump(mode="json", include=_SECTIONS, exclude_none=True)
    reward = dotted(run.phases[-1].artifact.manifest.settings["reward"])
    used = {value for name, value in reward.items() if name.endswith("verifier")} | {
        own.function for own in settings.reward.functions
    }
    unused = {"judge": "judge" not in used, "code": "code" not in used}
    unused["sandbox"] = unused["code"] and "python" not in settings.environment.tools
    values["reward"] = {name: value for name, value in values["reward"].items() if not unused.get(name)}
    values["reward"]["functions"] = [f"{own.weight:g} × {own.label}" for own in settings.reward.functions]
    values["reward"] |= {"verifier": "environment"} if "environment" in used else {}
    if not settings.environment.has_episodes:
        del values["environment"]
    rows = [
        (name, _file_names(value) if _FILES.fullmatch(name) else value)
        for name, value in dotted(values).items()
        if value != [] and not _PRIVATE.fullmatch(name)
    ]
    digests = [
        (f"digest of the verifier's {name}", value[:16]) for name, value in reward.items() if name.endswith("source")
    ]
    return Table("Settings", ("setting", "value"), [*rows, *digests])


def _file_names(value: Any) -> Any:
    return [*map(_file_names, value)] if isinstance(value, list) else PurePath(value).name
