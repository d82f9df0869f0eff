"""The subcommands that take a recipe. Each imports its own code, so that a flow's server starts meanwhile."""

from argparse import Namespace
from typing import TYPE_CHECKING

from sgpo.flows.launch import run_flow
from sgpo.flows.terminal import Output, TerminalEvents, shown_result
from sgpo_core.config.load import load_settings
from sgpo_core.report.tables import Table

if TYPE_CHECKING:
    from sgpo_core.stages.dag import Pipeline


def stages(arguments: Namespace) -> Output:
    """`run`, `profile`, `plan`, `train`, `evaluate`, `distill` and `merge`. A second's work needs no server."""
    if getattr(arguments, "dry_run", False):
        return _dry_run(arguments)
    if getattr(arguments, "table", None):
        return without_a_flow(arguments)
    for option, setting in {"student": "distill.student", "tuned": "merge.tuned", "alpha": "merge.alpha"}.items():
        if (value := getattr(arguments, option, None)) is not None:
            arguments.overrides.append(f"{setting}={value}")
    # Bad settings fail here, before a server starts or Prefect saves them.
    load_settings(arguments.recipe, arguments.overrides)
    name = "full_pipeline" if arguments.command == "run" else arguments.command
    result = run_flow("pipeline", name, arguments)
    return result, shown_result(result)


def without_a_flow(arguments: Namespace) -> Output:
    """`report`, and `plan --table`."""
    from sgpo_core.commands.run import run_command

    result = run_command(_pipeline(arguments), arguments.command, getattr(arguments, "table", None))
    return result, shown_result(result)


def compare(arguments: Namespace) -> Output:
    from sgpo_core.report.comparison import comparison_tables
    from sgpo_core.report.variants import check_target, load_variants

    check_target(arguments.target)
    load_variants(arguments.recipe, arguments.overrides, arguments.strategies, arguments.sweep, arguments.seeds)
    own = {name: getattr(arguments, name) for name in ("strategies", "seeds", "target")}
    result = run_flow("compare", "compare", arguments, sweeps=arguments.sweep, **own)
    return result, [*comparison_tables(result), f"\nReport: {result['report']}"]


def doctor(arguments: Namespace) -> Output:
    from sgpo_core.commands.doctor import examine

    pipeline = _pipeline(arguments)
    checks = list(examine(pipeline.settings, pipeline.workspace.store, TerminalEvents(), arguments.smoke))
    rows = [(check["check"], "ok" if check["ok"] else "FAILED", check["detail"]) for check in checks]
    result = {"ok": all(check["ok"] for check in checks), "checks": checks}
    return result, [Table("Checks", ("check", "", "detail"), rows)]


def estimate(arguments: Namespace) -> Output:
    from sgpo_core.commands.estimate import full_estimate
    from sgpo_core.cost.display import estimate_tables, recommendation

    pipeline, hardware = _pipeline(arguments), (arguments.cluster, arguments.gpus, arguments.nodes)
    result = full_estimate(pipeline.settings, pipeline.workspace.store, *hardware)
    return result, [*estimate_tables(result), "", *recommendation(result)]


def export(arguments: Namespace) -> Output:
    from sgpo_core.commands.export import export

    result = export(_pipeline(arguments), arguments.what, arguments.to)
    return result, [f"Wrote the {result['what']} to {result['path']}"]


def _dry_run(arguments: Namespace) -> Output:
    from sgpo_core.commands.run import dry_run
    from sgpo_core.cost.display import estimate_tables

    result = dry_run(_pipeline(arguments))
    return result, [*shown_result(result), *(estimate_tables(result["estimate"])[:1] if result["estimate"] else ())]


def _pipeline(arguments: Namespace) -> "Pipeline":
    from sgpo_core.commands.run import only
    from sgpo_core.stages.dag import Pipeline
    from sgpo_core.stages.stage import look_up, make
    from sgpo_core.store.store import Store

    settings, events = load_settings(arguments.recipe, arguments.overrides), TerminalEvents()
    executor = look_up if getattr(arguments, "dry_run", False) else only(arguments.command, arguments.recipe, make)
    return Pipeline(settings, Store(arguments.store, events.say), events, executor)
