"""An exported model's README. Cards get published, so local files go by their names and digests, not their paths."""

import json
from dataclasses import replace
from pathlib import PurePath

from sgpo_core.report.tables import WARNINGS, Table, result_tables
from sgpo_core.results.results import Results
from sgpo_core.results.shown_settings import shown_settings
from sgpo_core.results.summary import summary_of
from sgpo_core.stages.made import Made
from sgpo_core.text import markdown_text

_RESULTS = (*WARNINGS, "scores", "gains", "moves", "curve", "rewards", "histogram", "sources", "plan", "ledger")


def model_card(run: Results, what: str, best_step: int | None, dtype: str, scored_in: str) -> str:
    settings, identity = run.settings, run.base_identity
    result = summary_of(run if best_step is None else _with_the_best_as_final(run, best_step))
    # A model from the hub is known by its commit, and a folder by a shorter digest.
    repository = settings.model.partition("@")[0] if len(identity) == 40 else None
    library = "peft" if what == "adapter" else "transformers"
    header = [f"library_name: {library}", "pipeline_tag: text-generation", "tags: [sgpo, reinforcement-learning]"]
    header += [f"base_model: {json.dumps(repository)}"] if repository else []
    base, data = (
        markdown_text(repository or PurePath(settings.model).name),
        markdown_text(", ".join(str(own.role.source) for own in run.sources)),
    )
    introduction = f"# {base}, trained with sgpo\n\nReinforcement learning on {data}, with a verifier's rewards."
    if settings.continues:
        introduction += " It went on from an earlier run, whose final model is the one scored as `base`."
    if settings.train.lora_rank and what == "model":
        introduction += " LoRA adapters are merged into the weights."
    if dtype == scored_in == "float32" and what == "model":
        introduction += " Load the weights in float32, since rounding them can undo much of the training."
    elif dtype == "bfloat16" != scored_in:
        introduction += (
            " The weights were rounded to bfloat16 after they were scored, which can lower the scores a lot."
        )
    if best_step is not None:
        introduction += (
            f" These are the weights of step {best_step}, which had the best held-out score. Since it was chosen by "
            "that score, expect a little less on other problems. The costs are those of the whole run."
        )
    lineage = [("base model", identity), *[("earlier run", settings.continues)] * bool(settings.continues)]
    lineage += [(stage["name"], stage["key"]) for stage in result["stages"]]
    digests = {f"digest of {name}": own for name, own in run.files.items() if own}
    tables = [
        *(table for part in _RESULTS for table in result_tables({part: result.get(part)})),
        Table("Lineage", ("stage", "key"), lineage),
        Table("Settings", ("setting", "value"), list((shown_settings(settings) | digests).items())),
    ]
    return "\n\n".join(["\n".join(["---", *header, "---"]), introduction, *(table.markdown() for table in tables)])


def _with_the_best_as_final(run: Results, step: int) -> Results:
    """So that the card's scores are those of the weights beside it."""

    def as_final(stage: Made) -> Made:
        is_best = (stage.role.policy, stage.role.step) == ("step", step)
        return replace(stage, role=stage.role.model_copy(update={"policy": "final"})) if is_best else stage

    stages = [as_final(stage) for stage in run.stages if stage.role.policy != "final"]
    return Results(run.settings, stages, run.shelf, run.title)
