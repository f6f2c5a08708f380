"""`nadirlab plan`: each run's complexity, its status, and the time that it still needs."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from nadirlab.config.composition import Composer, RunSpec
from nadirlab.config.schema import select_changed_options
from nadirlab.report.markdown import escape_markdown, format_table
from nadirlab.serialization import to_builtins
from nadirlab.sweeps.planning import RemainingWork, RunPlan, plan_runs

MAX_LISTED_NAMES = 8


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("nadirlab plan", description="Build each run of a sweep and print its costs.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `nadirlab train`")
    parser.add_argument("-m", "--multirun", action="store_true", help="accepted, so that a train command can be reused")
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a directory with your own options")
    parser.add_argument("--costs", action="store_true", help="only parameters and GFLOPs, without status and time")
    parser.add_argument("--json", action="store_true", help="print a list of {choices, cost, …} and nothing else")
    flags = parser.parse_intermixed_args(arguments)
    specs = Composer(flags.config_dir).compose_runs(flags.overrides)
    with redirect_stdout(sys.stderr if flags.json else sys.stdout):
        plans = plan_runs(specs, estimates_work=not flags.costs)
    if flags.json:
        return print(json.dumps([_serialize_plan(plan) for plan in plans], indent=2))
    print(format_table([_format_cells(plan) for plan in plans], text_columns=1))
    print("\nBoth graphs are fused. The train columns include the layers that are used only in training.")
    if work := [plan.work for plan in plans if plan.work]:
        _print_remaining_work(work)
    elif not flags.costs:
        print("With data.root=PATH, this also shows each run's status and remaining time.")
    for plan in plans:
        if plan.cost.uncounted:
            print(f"The GFLOPs of {plan.spec.label or 'this run'} omit: {', '.join(plan.cost.uncounted)}")


def _serialize_plan(plan: RunPlan) -> object:
    content = to_builtins({"choices": plan.spec.choices, "changes": plan.spec.changes, "cost": plan.cost})
    return content | to_builtins(plan.work) if plan.work else content


def _print_remaining_work(work: Sequence[RemainingWork]) -> None:
    durations = [run.seconds for run in work if run.status != "finished"]
    total = _format_duration(sum(durations))
    print(f"Remaining: {len(durations)} of {len(work)} runs, about {total} in sequence on this machine.")
    if names := sorted(set().union(*(run.edited for run in work))):
        suffix = " and more" if len(names) > MAX_LISTED_NAMES else ""
        print(f"Changed since the stale runs were trained: {', '.join(names[:MAX_LISTED_NAMES])}{suffix}.")


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _describe_choices(spec: RunSpec) -> str:
    choices = spec.choices
    changed = [f"{group}={option}" for group, option in select_changed_options(choices, spec.config.task).items()]
    return " ".join([choices["model"], *changed])


def _format_cells(plan: RunPlan) -> dict[str, str]:
    spec, cost = plan.spec, plan.cost
    cells = {
        "row": escape_markdown(spec.label or spec.config.row or _describe_choices(spec)),
        "imgsz": str(cost.imgsz),
        "Params": f"{cost.params:,}",
        "GFLOPs": f"{cost.gflops:.3f}",
        "train Params": f"{cost.train_params:,}",
        "train GFLOPs": f"{cost.train_gflops:.3f}",
    }
    if plan.work:
        cells |= {"status": plan.work.status, "time left": _format_duration(plan.work.seconds)}
    return cells
