"""The published studies load, and their tables are reproducible from their records."""

import re
import runpy
import shutil

import pytest
from support import ROOT, parse_markdown_table, read_records, run_cli

PUBLISHED_DIRECTORY = ROOT / "results/published"


@pytest.mark.parametrize(("name", "run_count"), [("improved_yolov9", 15), ("sed_yolo", 18), ("sed_yolo_repeat", 15)])
def test_published_tables_are_reproduced(tmp_path, capsys, name, run_count):
    source = PUBLISHED_DIRECTORY / name
    study = shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("*.md", "*.tex", ".*"))
    assert [record["status"] for record in read_records(study)] == ["finished"] * run_count
    run_cli(capsys, "report", "--tables", study)
    for path in (*source.glob("*.md"), *source.glob("*.tex")):
        assert (study / path.name).read_bytes() == path.read_bytes()
    # The CSV columns are public. Their last digits can depend on the CPU.
    for path in source.glob("*.csv"):
        assert (study / path.name).read_bytes().splitlines()[0] == path.read_bytes().splitlines()[0]
    for path in study.glob("runs/*/run.json"):
        assert not re.search(r'[" ]/\w', path.read_text(encoding="utf-8")), "an absolute path was published"


def test_readme_table_matches_published_tables():
    readme_rows, ablation_rows, verdict_rows = (
        parse_markdown_table(path.read_text(encoding="utf-8"))
        for path in (
            ROOT / "README.md",
            PUBLISHED_DIRECTORY / "improved_yolov9/ablation.md",
            PUBLISHED_DIRECTORY / "improved_yolov9/verdicts.md",
        )
    )
    verdict_rows.insert(0, dict.fromkeys(verdict_rows[0], ""))  # the baseline has no verdict
    for readme_row, ablation_row, verdict_row in zip(
        readme_rows, ablation_rows, verdict_rows[: len(ablation_rows)], strict=True
    ):
        assert readme_row.items() <= (verdict_row | ablation_row).items()


def test_publishing_omits_weights_predictions_and_paths(tmp_path, monkeypatch):
    source = ROOT / "tests/released/format2"
    (original,) = read_records(source)
    commands = []
    monkeypatch.setattr("nadirlab.cli.main", commands.append)
    runpy.run_path(str(ROOT / "scripts/publish.py"))["publish_study"](source, tmp_path / "copy")
    (published,) = read_records(tmp_path / "copy")
    assert published["data"]["root"] == published["config"]["data"]["root"] == original["data"]["name"]
    assert published["metrics"] == original["metrics"]
    assert {path.name for path in tmp_path.glob("copy/runs/*/*")} == {"run.json", "curves.csv", "analysis.npz"}
    assert commands == [["report", str(tmp_path / "copy")]]
