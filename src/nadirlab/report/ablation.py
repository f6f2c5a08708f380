"""The tables of accuracy and cost: the ablation study, the comparison of detectors, and per-class AP."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from nadirlab.config.baseline import format_config_value
from nadirlab.config.schema import DEFAULT_OPTIONS
from nadirlab.report.columns import (
    COMPLEXITY_COLUMNS,
    FPS_COLUMN,
    INFERENCE_COMPLEXITY_COLUMNS,
    LATENCY_COLUMNS,
    METHOD_COLUMN,
    METRIC_COLUMNS,
    REPORTED_COLUMNS,
    SEED_COUNT_COLUMN,
    STATUS_COLUMN,
)
from nadirlab.report.footnotes import build_external_notes, build_notes
from nadirlab.report.row_labels import NAME_KEY, compute_row_labels, format_settings
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.report.table import (
    CHECK_MARK,
    DASH,
    Cell,
    Column,
    Note,
    Table,
    format_number,
    format_percent,
    highlight_best,
)
from nadirlab.runs.measurements import Latency
from nadirlab.runs.records import ExternalResult

RESERVED_PER_CLASS_KEYS = ("class", "boxes", "table")

type ColumnCells = dict[Column, list[Cell]]  # one cell per row


def build_ablation_table(section: Section) -> Table:
    return _build_results_table("Ablation study", section, section.rows, _build_label_cells(section))


def build_comparison_table(section: Section) -> Table | None:
    """Each model's least modified row and its best row, and the external results. None for a single detector."""
    rows_by_model = defaultdict(list)
    for row in section.evaluated_rows:
        rows_by_model[row.model_name].append(row)
    if not rows_by_model or len(rows_by_model) + len(section.external_results) < 2:
        return None

    rows: list[RunGroup] = []
    for model_rows in rows_by_model.values():
        least_modified_row = min(model_rows, key=lambda row: row.change_count)
        best_row = max(model_rows, key=lambda row: row.compute_mean_score(section.metric))
        rows += dict.fromkeys([least_modified_row, best_row])
    modification_cells = []
    for row, settings in zip(rows, compute_row_labels(rows).varying):
        modifications = {
            key: value
            for key, value in settings.items()
            if key not in ("model", NAME_KEY) and value not in (row.default_options.get(key), None)
        }
        text = section.labeler.describe_modifications(row) or DASH
        modification_cells.append(Cell(text, fields={"with": format_settings(modifications) or None}))
    label_cells = {
        Column("model", "Model", is_label=True): [_format_setting(section, "model", row.model_name) for row in rows],
        Column("with", "Modifications", is_label=True): modification_cells,
    }
    return _build_results_table("Comparison of detectors", section, rows, label_cells)


def build_per_class_table(section: Section) -> Table | None:
    """One table row per class, because a study often has more classes than methods."""
    if not section.evaluated_rows:
        return None
    metrics_by_method = {}
    for row in section.evaluated_rows:
        metrics_by_method[section.row_names[row]] = [run.metrics for run in row.finished_runs]
    for result in section.external_results:
        metrics_by_method[_format_external_name(result)] = [result.metrics]
    keys = [f"{name} (row)" if name in RESERVED_PER_CLASS_KEYS else name for name in metrics_by_method]

    table_rows = []
    for class_name, class_metrics in section.evaluated_rows[0].finished_runs[0].metrics.per_class.items():
        cells = []
        for key, seed_metrics in zip(keys, metrics_by_method.values()):
            scores = [getattr(metrics.per_class.get(class_name), section.metric, None) for metrics in seed_metrics]
            cells.append(format_percent(key, scores))
        table_row = {"class": Cell(class_name), "boxes": format_number(class_metrics.boxes, 0)}
        table_rows.append(table_row | dict(zip(keys, highlight_best(cells))))

    columns = [Column("class", "Class", is_label=True), Column("boxes", "Instances")]
    headings = [section.method_labels[row] for row in section.evaluated_rows]
    columns += map(Column, keys, [*headings, *map(_format_external_name, section.external_results)])
    has_several_seeds = any(len(seed_metrics) > 1 for seed_metrics in metrics_by_method.values())
    statistic = "mean ± SD over seeds" if has_several_seeds else "single seed"
    note = Note(f"{section.metric_label.removeprefix('m')} (%), {statistic}. The best result per class is in bold.")
    return Table(section.format_caption("Per-class AP"), columns, table_rows, [note, *build_external_notes(section)])


def _build_label_cells(section: Section) -> ColumnCells:
    """An ablation group with one non-default option is a column of check marks. Other settings show their values."""
    names = section.names
    row_settings = section.labels.varying
    label_cells: ColumnCells = {}
    has_named_rows = any(key.startswith(f"{NAME_KEY}=") for key in names.custom_names)
    if NAME_KEY in row_settings[0] or has_named_rows or (section.external_results and "model" not in row_settings[0]):
        label_cells[METHOD_COLUMN] = [
            Cell(section.method_labels[row], fields={NAME_KEY: settings[NAME_KEY]} if NAME_KEY in settings else {})  # type: ignore[dict-item]
            for row, settings in zip(section.rows, row_settings)
        ]
    for key in row_settings[0]:
        values = [settings[key] for settings in row_settings]
        options = set(map(str, values)) - {section.rows[0].default_options.get(key)}
        if key in DEFAULT_OPTIONS and len(options) == 1:
            (option,) = options
            column = Column(f"{key}={option}", names.format_value(key, option), is_label=True)
            label_cells[column] = [
                Cell(CHECK_MARK if value == option else "", fields={key: str(value)}) for value in values
            ]
        elif key != NAME_KEY:
            cells = [_format_setting(section, key, value) for value in values]
            if len({cell.text for cell in cells}) < len(set(map(format_config_value, values))):
                cells = [replace(cell, text=format_config_value(value)) for cell, value in zip(cells, values)]
            label_cells[Column(key, names.get_heading(key), is_label=True)] = cells
    return label_cells


def _format_setting(section: Section, key: str, value: object) -> Cell:
    if value is None:
        return Cell(DASH)
    text = section.names.format_value(key, value)
    text = {"true": CHECK_MARK, "false": "", "[]": DASH}.get(text, text)
    return Cell(text, fields={key: format_config_value(value)})


def _disambiguate_headings(columns: Sequence[Column]) -> list[Column]:
    counts = Counter(column.heading for column in columns)
    return [
        replace(column, heading=f"{column.heading} ({column.key})")
        if column.is_label and counts[column.heading] > 1
        else column
        for column in columns
    ]


def _build_results_table(title: str, section: Section, rows: Sequence[RunGroup], label_cells: ColumnCells) -> Table:
    column_cells = (
        label_cells
        | _build_status_cells(rows)
        | _build_metric_cells(rows)
        | _build_complexity_cells(rows)
        | _build_speed_cells([section.get_latencies(row) for row in rows])
        | _build_reported_cells(rows)
    )
    for result in section.external_results:
        _append_external_result(column_cells, result)

    cost_columns = {*LATENCY_COLUMNS, *(complexity.column for complexity in COMPLEXITY_COLUMNS)}
    for column, cells in column_cells.items():
        if column in cost_columns or column == FPS_COLUMN or column.key in METRIC_COLUMNS:
            column_cells[column] = highlight_best(cells, lower_is_better=column in cost_columns)

    keys = [column.key for column in column_cells]
    run_names = []
    for row in rows:
        run_names.append([run.name for run in row.runs])
    return Table(
        caption=section.format_caption(title),
        columns=_disambiguate_headings(list(column_cells)),
        rows=[dict(zip(keys, cells)) for cells in zip(*column_cells.values())],
        notes=build_notes(section, rows),
        run_names=run_names + [[] for _ in section.external_results],
        shows_runs=True,
    )


def _build_status_cells(rows: Sequence[RunGroup]) -> ColumnCells:
    column_cells: ColumnCells = {}
    if any(len(row.finished_runs) < len(row.runs) for row in rows):
        column_cells[STATUS_COLUMN] = []
        for row in rows:
            column_cells[STATUS_COLUMN].append(Cell(", ".join(sorted({run.status for run in row.runs}))))
    if any(len(row.runs) > 1 for row in rows):
        column_cells[SEED_COUNT_COLUMN] = [format_number(len(row.finished_runs), 0) for row in rows]
    return column_cells


def _build_metric_cells(rows: Sequence[RunGroup]) -> ColumnCells:
    column_cells: ColumnCells = defaultdict(list)
    for key, field_name in METRIC_COLUMNS.items():
        for row in rows:
            scores = [getattr(run.metrics, field_name) for run in row.finished_runs]
            column_cells[Column(key, key)].append(format_percent(key, scores))
    return column_cells


def _build_complexity_cells(rows: Sequence[RunGroup]) -> ColumnCells:
    costs = [row.finished_runs[0].cost if row.finished_runs else None for row in rows]
    has_training_only_parts = any(cost.train_params != cost.params for cost in costs if cost)
    column_cells = {}
    for complexity in COMPLEXITY_COLUMNS if has_training_only_parts else INFERENCE_COMPLEXITY_COLUMNS:
        values = [getattr(cost, complexity.field_name) / complexity.divisor if cost else None for cost in costs]
        column_cells[complexity.column] = [format_number(value, complexity.decimals) for value in values]
    return column_cells


def _build_speed_cells(row_latencies: Sequence[Sequence[Latency]]) -> ColumnCells:
    column_cells: ColumnCells = defaultdict(list)
    for latencies in row_latencies:
        fps = 1000 / median(latency.latency_ms for latency in latencies) if latencies else None
        column_cells[FPS_COLUMN].append(format_number(fps, 1))
        for column, field_prefix in LATENCY_COLUMNS.items():
            column_cells[column].append(_format_latency(column.key, field_prefix, latencies))
    return column_cells


def _format_latency(key: str, field_prefix: str, latencies: Sequence[Latency]) -> Cell:
    if not latencies:
        return Cell(DASH, fields={key: None, f"{key} IQR": None})
    median_ms = median(getattr(latency, f"{field_prefix}_ms") for latency in latencies)
    iqr_ms = median(getattr(latency, f"{field_prefix}_iqr_ms") for latency in latencies)
    return Cell(f"{median_ms:.1f} ± {iqr_ms:.1f}", median_ms, {key: median_ms, f"{key} IQR": iqr_ms})


def _build_reported_cells(rows: Sequence[RunGroup]) -> ColumnCells:
    papers = [row.first_run.config.paper for row in rows]
    column_cells = {}
    for column, key in REPORTED_COLUMNS.items():
        texts = [str(paper.reported.get(key, DASH)) if paper else DASH for paper in papers]
        if set(texts) != {DASH}:
            column_cells[column] = list(map(Cell, texts))
    return column_cells


def _append_external_result(column_cells: ColumnCells, result: ExternalResult) -> None:
    """The result's name goes in the first column, of the table and of the CSV. Its settings and costs are unknown."""
    name = _format_external_name(result)
    is_name_exported = False
    for index, (column, cells) in enumerate(column_cells.items()):
        field_names = [column.key] if cells[0].fields is None else list(cells[0].fields)
        if not is_name_exported:
            cells.append(Cell(name if index == 0 else DASH, fields=dict.fromkeys(field_names, name)))
            is_name_exported = bool(field_names)
        elif column.key in METRIC_COLUMNS:
            cells.append(format_percent(column.key, [getattr(result.metrics, METRIC_COLUMNS[column.key])]))
        else:
            cells.append(Cell(DASH, fields=dict.fromkeys(field_names)))


def _format_external_name(result: ExternalResult) -> str:
    return f"{result.name} *"
