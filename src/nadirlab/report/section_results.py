"""All tables and test results of a section, which every output format presents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nadirlab.report.ablation import build_ablation_table, build_comparison_table, build_per_class_table
from nadirlab.report.section import Section
from nadirlab.report.setup_paragraph import describe_setup
from nadirlab.report.table import Table

if TYPE_CHECKING:
    from nadirlab.report.schedule_trends import ScheduleTrend
    from nadirlab.report.verdicts import ComparisonResult
    from nadirlab.stats.effects import Effect

# Table kind, which is its file stem and its W&B key → title.
TABLE_TITLES = {
    "verdicts": "Significance tests",
    "effects": "Main effects and interactions",
    "schedules": "Effects by training schedule",
    "ablation": "Ablation study",
    "comparison": "Comparison of detectors",
    "per_class": "Per-class AP",
}


@dataclass(frozen=True)
class SectionResults:
    section: Section
    tables: Mapping[str, Table]  # by kind; a kind that does not apply to the section is absent
    comparisons: Sequence["ComparisonResult"]
    effects: Sequence["Effect"]
    trends: Sequence["ScheduleTrend"]
    setup: str  # the paragraph of experimental setup


def compute_section_results(section: Section) -> SectionResults:
    # SciPy and statsmodels take a second to import, which the table that follows each job does not need.
    from nadirlab.report.schedule_table import build_schedule_table
    from nadirlab.report.schedule_trends import compute_schedule_trends
    from nadirlab.report.verdict_tables import build_effect_table, build_verdict_table
    from nadirlab.report.verdicts import compute_comparisons, compute_effects

    comparisons = compute_comparisons(section)
    effects = compute_effects(section)
    trends = compute_schedule_trends(section, comparisons)
    tables = {
        "verdicts": build_verdict_table(section, comparisons),
        "effects": build_effect_table(section, effects),
        "schedules": build_schedule_table(section, trends),
        "ablation": build_ablation_table(section),
        "comparison": build_comparison_table(section),
        "per_class": build_per_class_table(section),
    }
    present_tables = {kind: table for kind, table in tables.items() if table}
    return SectionResults(section, present_tables, comparisons, effects, trends, describe_setup(section))


def collect_tables(results: Sequence[SectionResults], kind: str) -> list[Table]:
    return [result.tables[kind] for result in results if kind in result.tables]
