"""The notes under the ablation and comparison tables: how each number was measured, and its limitations."""

from collections.abc import Sequence

from nadirlab.config.baseline import format_config_value
from nadirlab.config.schema import DEFAULT_OPTIONS, PaperConfig
from nadirlab.report.columns import (
    COMPLEXITY_COLUMNS,
    FPS_COLUMN,
    LATENCY_COLUMNS,
    REPORTED_COLUMNS,
    TRAINING_COMPLEXITY_COLUMNS,
)
from nadirlab.report.row_labels import NAME_KEY, compute_row_labels, format_settings
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.report.table import Note
from nadirlab.runs.records import FinishedRun, RunRecord
from nadirlab.runs.storage import select_finished

AP_DEFINITIONS = {
    "coco": "AP follows the COCO definition",
    "yolo": "AP uses YOLO-style interpolation, which gives higher values than COCO's (AP by size follows COCO)",
    "dota": "AP uses the 11-point interpolation of the DOTA devkit (AP by size follows COCO)",
}
# Common settings that the note omits.
IMPLICIT_KEYS = (NAME_KEY, "precision", "scorer")
IMPLICIT_VALUES = {"recipe": "default", "devices": 1, "callbacks": "none"}
SIZE_KEYS = ("AP small", "AP medium", "AP large")
MAX_RELATIVE_IQR = 0.25  # a latency measurement is unstable if its IQR exceeds this fraction of its median
COMPLEXITY_KEYS = [complexity.column.key for complexity in COMPLEXITY_COLUMNS]
TRAINING_COMPLEXITY_KEYS = [complexity.column.key for complexity in TRAINING_COMPLEXITY_COLUMNS]
LATENCY_KEYS = [column.key for column in LATENCY_COLUMNS]
SPEED_KEYS = [FPS_COLUMN.key, *LATENCY_KEYS]
REPORTED_KEYS = [column.key for column in REPORTED_COLUMNS]
SINGLE_SEED_HINT = Note("Add seed=0,1,2 to estimate the variance between runs.", is_diagnostic=True)


def build_notes(section: Section, rows: Sequence[RunGroup]) -> list[Note]:
    runs = [run for row in rows for run in row.runs]
    notes = [*_describe_shared_settings(section, rows), *map(Note, describe_preprocessing(section, runs))]
    if finished_runs := select_finished(runs):
        notes += _describe_evaluation(section, finished_runs)
        notes += _describe_seeds(rows)
        notes += _describe_complexity(finished_runs)
        notes += _describe_speed(section, rows)
    return [*notes, *_describe_paper(section, rows), *build_external_notes(section), *_describe_problems(runs)]


def build_external_notes(section: Section) -> list[Note]:
    if not section.external_results:
        return []
    return [Note("Methods marked * are predictions from other tools, evaluated with the same protocol.")]


def _describe_shared_settings(section: Section, rows: Sequence[RunGroup]) -> list[Note]:
    phrases = []
    implicit_values = rows[0].default_options | IMPLICIT_VALUES
    for key, value in compute_row_labels(rows).shared.items():
        if value is None or key in IMPLICIT_KEYS or implicit_values.get(key) == value:
            continue
        phrases.append(section.names.describe_setting(key, value))
    return [Note(f"Common settings: {', '.join(phrases)}.")] if phrases else []


def describe_preprocessing(section: Section, runs: Sequence[RunRecord]) -> list[str]:
    texts = []
    for run in runs:
        imagery = run.data.imagery
        if imagery.stretch or list(imagery.bands) != [1, 2, 3]:
            stretch = ", stretched to 8 bits" if imagery.stretch else ""
            texts.append(f"Input bands: {', '.join(map(str, imagery.bands))} of {imagery.file_bands}{stretch}.")
        if tiling := run.data.tiling:
            scale_list = ", ".join(f"{scale:g}" for scale in tiling.scales)
            scales = "" if tiling.scales == [1] else f", at scales {scale_list}"
            unit = "individual tiles" if run.evaluation_key.tiling else "whole scenes, after merging the tiles"
            texts.append(
                f"Images are split into {tiling.tile}×{tiling.tile} px tiles with {tiling.overlap} px overlap{scales} "
                f"({tiling.train:,} training and {tiling.val:,} {section.split_label} tiles). Evaluation is on {unit}."
            )
    return list(dict.fromkeys(texts))


def _describe_evaluation(section: Section, runs: Sequence[FinishedRun]) -> list[Note]:
    first_run = runs[0]
    unit = "tile" if first_run.data.tiling else "image"
    limit = first_run.metrics.max_detections
    limit_clause = f", with at most {limit:,} detections per {unit}" if limit else ""
    notes = [
        Note(f"Metrics are in %. {AP_DEFINITIONS[first_run.config.protocol]}{limit_clause}."),
        Note("Precision (P) and recall (R) are at IoU 0.5 and the confidence threshold that maximizes F1.", ["P", "R"]),
        Note("Objects are small below an area of 32×32 px, and large above 96×96 px.", SIZE_KEYS),
    ]
    selections = {run.config.recipe.select for run in runs}
    if "best" in selections:
        subject = "Checkpoints" if len(selections) == 1 else "With recipe.select=best, checkpoints"
        notes.append(Note(f"{subject} are selected on the {section.split_label} set, which biases the metrics upward."))
    else:
        notes.append(Note("The moving average of the weights at the final epoch is evaluated."))
    if len(precisions := {run.environment.precision for run in runs}) > 1:
        notes.append(Note(f"Training precision differs between runs: {', '.join(sorted(precisions))}."))
    return notes


def _describe_seeds(rows: Sequence[RunGroup]) -> list[Note]:
    seed_counts = {len(row.finished_runs) for row in rows if row.finished_runs}
    if max(seed_counts) > 1:
        count = str(max(seed_counts)) if len(seed_counts) == 1 else f"{min(seed_counts)} to {max(seed_counts)}"
        return [Note(f"Results are mean ± SD over {count} seeds. Bold marks the best value, not significance.")]
    if len(rows) > 1:
        return [Note("Results are from a single seed, so their variance is unknown."), SINGLE_SEED_HINT]
    return []


def _describe_complexity(runs: Sequence[FinishedRun]) -> list[Note]:
    sizes = " or ".join(f"{size}×{size}" for size in sorted({run.cost.imgsz for run in runs}))
    text = f"Params and GFLOPs are for the fused inference model at {sizes} px, with 2 FLOPs per multiply-add."
    if uncounted := sorted({name for run in runs for name in run.cost.uncounted}):
        text += f" GFLOPs exclude these operators: {', '.join(uncounted)}."
    notes = [Note(text, COMPLEXITY_KEYS)]
    if any(run.cost.train_params != run.cost.params for run in runs):
        notes.append(Note("Training Params and GFLOPs include training-only branches.", TRAINING_COMPLEXITY_KEYS))
    return notes


def _describe_speed(section: Section, rows: Sequence[RunGroup]) -> list[Note]:
    notes = []
    eager_names = []
    is_unstable = False
    for row in rows:
        latencies = section.get_latencies(row)
        if any(latency.latency_method == "eager" for latency in latencies):
            eager_names.append(section.method_labels[row])
        is_unstable |= any(latency.latency_iqr_ms > MAX_RELATIVE_IQR * latency.latency_ms for latency in latencies)

    if protocol := section.latency_protocol:
        conditions = [protocol.precision, f"batch {protocol.batch}", f"{protocol.runtime} on {protocol.device}"]
        if protocol.threads:
            conditions.append("1 thread" if protocol.threads == 1 else f"{protocol.threads} threads")
        if protocol.cuda_graphs:
            conditions.append("CUDA graph replay")
        text = f"Speed is measured on the fused model after warm-up ({', '.join(conditions)}). FPS excludes NMS."
        notes.append(Note(text, SPEED_KEYS))
        notes.append(Note("Latency is median ± IQR, and excludes NMS unless stated.", LATENCY_KEYS))
        if protocol.cuda_graphs and eager_names:
            text = "Measured in eager mode, with kernel launch overhead, because CUDA graph capture is not possible"
            notes.append(Note(f"{text}: {'; '.join(eager_names)}.", SPEED_KEYS))
    if is_unstable:
        text = f"Timing was unstable (IQR above {MAX_RELATIVE_IQR:.0%} of the median), so speeds may differ by chance."
        notes.append(Note(text, SPEED_KEYS))
    if any(row.finished_runs and not section.get_latencies(row) for row in rows):
        text = "Speed is shown only for rows that were measured together; nadirlab speed measures all rows."
        notes.append(Note(text, SPEED_KEYS, is_diagnostic=True))
    return notes


def _describe_problems(runs: Sequence[RunRecord]) -> list[Note]:
    texts = []
    if accepted_count := sum(run.accepted is not None for run in runs):
        texts.append(
            f"Trained with earlier code and accepted with accept_stale=true: {accepted_count} of {len(runs)} runs."
        )
    texts += [f"Dataset warning: {warning}." for warning in runs[0].data.warnings]
    for run in runs:
        if run.status != "finished":
            texts.append(f"{run.name} {run.status}: {run.error}." if run.error else f"{run.name} {run.status}.")
    return [Note(text, is_diagnostic=True) for text in texts]


def _describe_paper(section: Section, rows: Sequence[RunGroup]) -> list[Note]:
    titles = []
    deviations = []
    for row in rows:
        if paper := row.first_run.config.paper:
            titles.append(paper.title or "the original paper")
            deviations += _find_deviations(row.first_run, paper, section.split_label)
    if not titles:
        return []
    notes = [Note(f"Reported values are quoted from {'; '.join(dict.fromkeys(titles))}.", REPORTED_KEYS)]
    if deviations:
        text = "They are not directly comparable with these results, because the settings differ"
        notes.append(Note(f"{text}: {'; '.join(dict.fromkeys(deviations))}.", REPORTED_KEYS))
    return notes


def _find_deviations(run: RunRecord, paper: PaperConfig, split_label: str) -> list[str]:
    """Describes each setting in which a run of an experiment's row differs from the paper."""
    actual_settings = run.config.flatten_keys() | run.choices
    paper_settings = DEFAULT_OPTIONS | {"task": "detect"} | dict(paper.settings)
    deviations = []
    for key, expected in paper_settings.items():
        if (actual := actual_settings.get(key)) != expected:
            deviations.append(f"{key}={format_config_value(actual)} (paper: {format_config_value(expected)})")
    deviations += [format_settings({key: value}) for key, value in run.changes.items() if key not in paper_settings]

    if tiling := run.data.tiling:
        image_counts = [tiling.train, tiling.val]
    else:
        image_counts = [run.data.splits["train"].images, run.data.splits["val"].images]
    if paper.images and paper.images != image_counts:
        deviations.append(
            f"{image_counts[0]:,} training and {image_counts[1]:,} {split_label} images "
            f"(paper: {paper.images[0]:,} and {paper.images[1]:,})"
        )
    if paper.pretrained is not None and paper.pretrained != bool(run.config.weights):
        if paper.pretrained:
            deviations.append("random initialization (paper: COCO-pretrained weights)")
        else:
            deviations.append("pretrained weights (paper: random initialization)")
    return deviations
