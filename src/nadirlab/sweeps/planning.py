"""Each run's complexity, cache status and remaining time, without training it."""

from collections.abc import Sequence
from dataclasses import dataclass

from nadirlab.config.composition import RunSpec
from nadirlab.config.schema import DEFAULT_OPTIONS
from nadirlab.errors import ConfigError
from nadirlab.runs.layout import CURVES_FILE
from nadirlab.runs.measurements import Complexity
from nadirlab.serialization import compute_digest
from nadirlab.sweeps import tasks
from nadirlab.sweeps.run_cache import CacheState, find_cached_runs


@dataclass(frozen=True)
class RemainingWork:
    """The field names are keys of `nadirlab plan --json`."""

    status: CacheState
    edited: list[str]  # the definitions that changed since the stale run was trained
    seconds: float


@dataclass(frozen=True)
class RunPlan:
    spec: RunSpec
    cost: Complexity
    work: RemainingWork | None


def plan_runs(specs: Sequence[RunSpec], estimates_work: bool = True) -> list[RunPlan]:
    """`work` is None unless `estimates_work` is set and every run has data."""
    if tuning := specs[0].tuning:
        raise ConfigError(
            "plan cannot know the values that hydra/sweeper=optuna will try. Remove the sweeper's settings, and give "
            f"{', '.join(tuning.space)} one value; the {tuning.sweeper.n_trials} trials of a row each take about as "
            "long as its run with data.split=holdout"
        )
    costs = _compute_complexities(specs)
    has_data = all(spec.config.data.root or spec.config.data.name == "demo" for spec in specs)
    if not (estimates_work and has_data):
        return [RunPlan(spec, cost, None) for spec, cost in zip(specs, costs)]
    return [RunPlan(spec, cost, work) for spec, cost, work in zip(specs, costs, _estimate_remaining_work(specs))]


def _compute_complexities(specs: Sequence[RunSpec]) -> list[Complexity]:
    from nadirlab.data.loading import count_classes_and_bands
    from nadirlab.evaluation.complexity import compute_complexity
    from nadirlab.models.contract_checks import verify_detector
    from nadirlab.training.spec_checks import build_checked_detector, map_run_specs

    costs_by_detector: dict[str, Complexity] = {}
    counts_by_data: dict[str, tuple[int, int]] = {}

    def compute_spec_complexity(spec: RunSpec) -> Complexity:
        config = spec.config
        data_key = compute_digest(config.data, config.task)
        if data_key not in counts_by_data:
            counts_by_data[data_key] = count_classes_and_bands(config.data, config.task)
        class_count, band_count = counts_by_data[data_key]
        detector_config = [getattr(config, key) for key in ("model", "task", "imgsz", *DEFAULT_OPTIONS)]
        detector_key = compute_digest(class_count, band_count, detector_config)
        if detector_key not in costs_by_detector:
            detector = build_checked_detector(spec, class_count, band_count, download=False)
            verify_detector(detector, class_count, band_count)
            costs_by_detector[detector_key] = compute_complexity(detector, config.imgsz, band_count)
        return costs_by_detector[detector_key]

    return map_run_specs(specs, compute_spec_complexity)


def _estimate_remaining_work(specs: Sequence[RunSpec]) -> list[RemainingWork]:
    requests, _ = tasks.prepare_requests(specs, checks_devices=False)
    statuses = find_cached_runs(requests)
    unfinished_specs = [spec for spec, status in zip(specs, statuses) if status.state != "finished"]
    durations = iter(tasks.estimate_durations(unfinished_specs))
    work = []
    for spec, status in zip(specs, statuses):
        seconds = 0.0 if status.state == "finished" else next(durations)
        curves_path = status.run_directory / CURVES_FILE
        if status.state == "resumable" and curves_path.exists():
            completed_epochs = len(curves_path.read_bytes().splitlines()) - 1
            seconds *= 1 - completed_epochs / spec.config.epochs
        elif status.state != "finished":
            seconds *= 1 - tasks.count_reusable_epochs(spec) / spec.config.epochs
        work.append(RemainingWork(status.state, list(status.edited_names), round(seconds, 1)))
    return work
