"""The subcommands that take a recipe. Each imports its own code, so that a flow's server starts meanwhile."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from sgpo.flows.launch import run_flow
from sgpo.flows.terminal import Output, TerminalEvents, shown_result
from sgpo_core.config.load import load_settings
from sgpo_core.config.titles import title_of
from sgpo_core.errors import InputError
from sgpo_core.report.tables import Table

if TYPE_CHECKING:
    from sgpo_core.stages.dag import Pipeline


def stages(arguments: Namespace) -> Output:
    """`run`, `profile`, `plan`, `train`, `evaluate`, `distill` and `merge`. A second's work needs no server."""
    if getattr(arguments, "dry_run", False):
        return _dry_run(arguments)
    if getattr(arguments, "table", None):
        return without_a_flow(arguments)
    if getattr(arguments, "run", None) or getattr(arguments, "model", None):
        return _evaluate_another(arguments)
    for option, setting in {"student": "distill.student", "tuned": "merge.tuned", "alpha": "merge.alpha"}.items():
        if (value := getattr(arguments, option, None)) is not None:
            arguments.overrides.append(f"{setting}={value}")
    # Bad settings fail here, before a server starts or Prefect saves them.
    load_settings(arguments.recipe, arguments.overrides)
    name = "full_pipeline" if arguments.command == "run" else arguments.command
    result = run_flow("pipeline", name, arguments)
    return result, shown_result(result)


def _evaluate_another(arguments: Namespace) -> Output:
    if arguments.run and arguments.model:
        raise InputError("Give either --run or --model.")
    load_settings(None if arguments.run else arguments.recipe, [] if arguments.run else arguments.overrides)
    own = {"run": arguments.run} if arguments.run else {"model": arguments.model, "untrained": True}
    result = run_flow("pipeline", "evaluate", arguments, **own)
    return result, shown_result(result)


def without_a_flow(arguments: Namespace) -> Output:
    """`report`, and `plan --table`."""
    from sgpo.flows.subcommands.runs import stored_run
    from sgpo_core.commands.run import report_run, run_command

    if getattr(arguments, "run", None):
        result = report_run(stored_run(arguments), TerminalEvents())
    else:
        result = run_command(_pipeline(arguments), arguments.command, getattr(arguments, "table", None))
    return result, shown_result(result)


def compare(arguments: Namespace) -> Output:
    from sgpo_core.report.comparison import comparison_tables
    from sgpo_core.report.variants import check_target, load_variants

    check_target(arguments.target)
    if arguments.more or arguments.runs:
        result = _compare_runs(arguments)
    else:
        load_variants(arguments.recipe, arguments.overrides, arguments.strategies, arguments.sweep, arguments.seeds)
        own = {name: getattr(arguments, name) for name in ("strategies", "seeds", "target")}
        result = run_flow("compare", "compare", arguments, sweeps=arguments.sweep, **own)
    return result, [*comparison_tables(result), f"\nReport: {result['report']}"]


def _compare_runs(arguments: Namespace) -> dict[str, Any]:
    from sgpo_core.commands.comparison import compare_runs
    from sgpo_core.stages.stage import make
    from sgpo_core.store.store import Store

    if arguments.strategies or arguments.sweep or arguments.overrides or arguments.seeds > 1:
        raise InputError("Finished runs are compared as they are, without --strategies, --sweep, --seeds or --set.")
    runs, events = [*filter(None, [arguments.named]), *arguments.more, *arguments.runs], TerminalEvents()
    return compare_runs(Store(arguments.store, events.say), runs, arguments.target, events, make)


def doctor(arguments: Namespace) -> Output:
    from sgpo_core.commands.doctor import examine

    pipeline = _pipeline(arguments)
    checks = list(examine(pipeline.settings, pipeline.workspace.store, TerminalEvents(), arguments.smoke))
    rows = [(check["check"], "ok" if check["ok"] else "FAILED", check["detail"]) for check in checks]
    result = {"ok": all(check["ok"] for check in checks), "checks": checks}
    return result, [Table("Checks", ("check", "", "detail"), rows)]


def estimate(arguments: Namespace) -> Output:
    from sgpo_core.commands.estimate import full_estimate
    from sgpo_core.estimate.display import estimate_tables, recommendation

    pipeline, hardware = _pipeline(arguments), (arguments.cluster, arguments.gpus, arguments.nodes)
    result = full_estimate(pipeline.settings, pipeline.workspace.store, *hardware, arguments.answer_tokens)
    return result, [*estimate_tables(result), "", *recommendation(result)]


def export(arguments: Namespace) -> Output:
    from sgpo.flows.subcommands.runs import stored_run
    from sgpo_core.commands.export import export, export_results

    what, best = arguments.what, arguments.checkpoint == "best"
    if arguments.run:
        opened = stored_run(arguments).opened(f"export {what}", TerminalEvents())
        result = export_results(opened, what, arguments.to, best)
    else:
        result = export(_pipeline(arguments), what, arguments.to, best)
    return result, [f"Wrote the {what}{f' of step {step}' if (step := result.get('step')) else ''} to {result['path']}"]


def _dry_run(arguments: Namespace) -> Output:
    from sgpo_core.commands.run import dry_run
    from sgpo_core.estimate.display import estimate_tables

    result = dry_run(_pipeline(arguments))
    return result, [*shown_result(result), *(estimate_tables(result["estimate"])[:1] if result["estimate"] else ())]


def _pipeline(arguments: Namespace) -> "Pipeline":
    from sgpo_core.commands.run import only
    from sgpo_core.stages.dag import Pipeline
    from sgpo_core.stages.stage import look_up, make
    from sgpo_core.store.store import Store

    settings, events = load_settings(arguments.recipe, arguments.overrides), TerminalEvents()
    executor = look_up if getattr(arguments, "dry_run", False) else only(arguments.command, arguments.recipe, make)
    pipeline = Pipeline(settings, Store(arguments.store, events.say), events, executor)
    pipeline.workspace.title = title_of(arguments.recipe, arguments.overrides)
    return pipeline
