"""The tables of `nadirlab report`, and the protection of a study's files, on generated run records."""

import csv
import math
import shutil
import subprocess
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from scipy.stats import ttest_rel
from support import ROOT, compose_spec, parse_markdown_table, run_cli

from nadirlab.config.identity import get_identity_config
from nadirlab.config.schema import GROUPS, TuningSummary
from nadirlab.report.display_names import OPTION_NAMES
from nadirlab.report.figures.schedule_effects import draw_schedule_effects
from nadirlab.report.section_results import compute_section_results
from nadirlab.report.study import prepare_study, read_study
from nadirlab.report.writer import write_ablation
from nadirlab.runs.measurements import Latency, LatencyProtocol
from nadirlab.runs.records import ExternalResult
from nadirlab.runs.storage import load_record, load_study, save_external_result, save_record
from nadirlab.sweeps.report_builder import build_report

SPECIAL_NAMES = [
    "a|b",
    "<b>x</b>",
    "_x_ *y*",
    "[a](b) `c` &amp;",
    "p2_dyhead \\",
    "=1+1",
    "50% $x^2$ #1 {~}",
    "é 中 a--b",
    "@x",
    "Class",
]


@pytest.fixture(scope="module")
def template():
    """A finished run with the default options and no latency."""
    (record,), _ = load_study(ROOT / "tests/released/format2")
    spec = compose_spec("epochs=1")
    return replace(record, choices=dict(spec.choices), changes={}, config=spec.config, latency=None)


@pytest.fixture
def add_run(template, tmp_path):
    """Saves a modified copy of `template` in the study at `tmp_path`."""

    def save_run(score=0.5, choices=None, changes=None, config=None, metrics=None, fingerprints=None, **fields):
        index = len(list(tmp_path.glob("runs/*")))
        config_fingerprint = repr([choices, changes, config])
        record = replace(
            template,
            started=f"2020-01-01T00:00:{index:02}",
            seed=index,
            choices=template.choices | (choices or {}),
            changes=changes or {},
            config=replace(template.config, **config or {}),
            metrics=replace(template.metrics, map50=score, map=score, **metrics or {}),
            fingerprints=replace(template.fingerprints, config=config_fingerprint, **fingerprints or {}),
        )
        run_directory = tmp_path / f"runs/run{index}"
        run_directory.mkdir(parents=True)
        save_record(replace(record, **fields), run_directory)

    return save_run


@pytest.fixture
def run_report(tmp_path, capsys):
    """Runs `report --tables` on the study at `tmp_path`, and returns the text of one of its files."""

    def run_and_read(*flags, name="ablation.md"):
        run_cli(capsys, "report", "--tables", tmp_path, *flags)
        return (tmp_path / name).read_text(encoding="utf-8-sig")

    return run_and_read


def get_columns(markdown, *headings):
    """The rows of the first table, as tuples, or as strings for a single heading."""
    rows = [tuple(map(row.get, headings)) for row in parse_markdown_table(markdown)]
    return rows if len(headings) > 1 else [value for (value,) in rows]


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def make_latency(method="eager", **protocol_fields):
    defaults = {"device": "A", "timed": "1", "threads": 1, "batch": 1, "confidence": 0.25, "rounds": 15}
    return Latency(
        latency_ms=10,
        latency_iqr_ms=1,
        fps=100,
        latency_nms_ms=20,
        latency_nms_iqr_ms=1,
        fps_nms=50,
        latency_method=method,
        speed_protocol=LatencyProtocol(**defaults | protocol_fields),
    )


def read_file_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_seeds_are_averaged_and_baseline_is_first(add_run, run_report):
    for score, choices in ((0.7, {"neck": "se"}), (0.5, None), (0.6, None), (0.9, {"head": "p2"})):
        add_run(score, choices)
    markdown = run_report()
    assert get_columns(markdown, "SE", "P2 head", "n", "mAP50") == [
        ("", "", "2", "55.0 ± 7.1"),
        ("✓", "", "1", "70.0"),
        ("", "✓", "1", "90.0"),
    ]
    assert "**90.0**" in markdown and "**70.0**" not in markdown
    first_row = parse_csv(run_report(name="ablation.csv"))[0]
    assert (first_row["neck"], first_row["runs"]) == ("none", "run1 run2")
    assert float(first_row["mAP50 SD"]) == pytest.approx(50**0.5)


def test_baseline_option_is_stored_until_reset(add_run, run_report):
    add_run(0.5)
    add_run(0.9, {"head": "p2"})
    assert get_columns(run_report("--baseline", "head=p2"), "mAP50") == ["90.0", "50.0"]
    assert get_columns(run_report(), "mAP50") == ["90.0", "50.0"]
    assert get_columns(run_report("--baseline", ""), "mAP50") == ["50.0", "90.0"]
    for flag in ("--baseline", "--ours"):
        with pytest.raises(SystemExit, match="the rows are: baseline; head=p2"):
            run_report(flag, "head=p9")


def test_baseline_option_accepts_values_in_override_syntax(add_run, run_report):
    add_run(0.1, changes={"neck.wide": False})
    add_run(0.2, changes={"neck.wide": True}, config={"neck": {"wide": True}})
    assert get_columns(run_report("--baseline", "neck.wide=true"), "mAP50") == ["20.0", "10.0"]


@pytest.mark.parametrize("content", ["{", '{"margin": "wide"}', '{"metric": "f1"}', '{"title": "mine"}'])
def test_invalid_options_file_is_named_and_preserved(add_run, run_report, tmp_path, content):
    add_run()
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(SystemExit, match=r"report\.json is not valid"):
        run_report("--margin", "1")
    assert (tmp_path / "report.json").read_text() == content


def test_each_varying_setting_is_a_column(add_run, run_report):
    add_run()
    add_run(config={"epochs": 7})
    add_run(changes={"recipe.clip": 5})
    assert get_columns(run_report(), "Epochs", "recipe.clip") == [("1", "10.0"), ("7", "10.0"), ("1", "5")]


def test_settings_use_override_syntax(add_run, run_report):
    add_run()
    add_run(changes={"neck.wide": True, "neck.skip_levels": ["p3", "p4"]})
    rows = parse_csv(run_report(name="ablation.csv"))
    assert [(row["neck.wide"], row["neck.skip_levels"]) for row in rows] == [("false", "[]"), ("true", "[p3,p4]")]


def test_columns_option_selects_latex_columns_and_their_notes(add_run, run_report):
    add_run(0.25)
    add_run(0.5, {"neck": "se"})
    narrow = run_report("--columns", "params, map50-95", name="ablation.tex")
    assert "\nSE & Params (M) & mAP50--95 \\\\\n" in narrow
    assert "& \\textbf{50.0} \\\\ % run1" in narrow
    assert "multiply-add" in narrow and "Precision (P)" not in narrow
    with pytest.raises(SystemExit, match="no column 'speed'; the columns are: SE, P, R"):
        run_report("--columns", "mAP50,speed")
    assert run_report(name="ablation.tex") == narrow
    assert "GFLOPs" in parse_markdown_table(run_report())[0]
    assert "& mAP75 & mAP50--95 & AP small & AP medium &" in run_report("--columns", "all", name="ablation.tex")
    default = run_report("--columns", "", name="ablation.tex")
    assert "\nSE & P & R & mAP50 & mAP50--95 & AP small & Params (M) & GFLOPs \\\\\n" in default


@pytest.mark.parametrize("names", ["row,ms,ms with NMS", "Method,Latency,Latency + NMS (ms)"])
def test_columns_option_accepts_keys_and_headings(add_run, run_report, names):
    add_run(config={"row": "mine"})
    latex = run_report("--columns", names, name="ablation.tex")
    assert "\nMethod & Latency (ms) & Latency + NMS (ms) \\\\\n" in latex


def test_diagnostic_notes_are_latex_comments(add_run, run_report):
    add_run()
    add_run(choices={"neck": "se"}, status="failed", error="first line\n\\undefined")
    lines = run_report(name="ablation.tex").splitlines()
    for text in ("seed=0,1,2", "undefined"):
        assert [line[0] for line in lines if text in line] == ["%"]
    assert get_columns(run_report(), "Status") == ["finished", "failed"]


def test_other_data_code_or_protocol_gets_separate_table(add_run, run_report, tmp_path):
    add_run(0.1)
    add_run(0.2, fingerprints={"code": "other"})
    add_run(0.3, fingerprints={"data": "other"})
    add_run(0.4, config={"protocol": "yolo"})
    sections = run_report().split("\nAblation study on ")[1:]
    assert [get_columns(section, "mAP50") for section in sections] == [["20.0"], ["10.0"], ["30.0"], ["40.0"]]
    assert "Not comparable" in sections[1]
    assert not (tmp_path / "verdicts.md").exists()
    assert [row["table"] for row in parse_csv(run_report(name="ablation.csv"))] == ["1", "2", "3", "4"]


def test_external_result_is_a_row_without_costs(add_run, run_report, tmp_path):
    add_run(0.1)
    add_run(0.2, {"neck": "se"})
    record = load_record(tmp_path / "runs/run0")
    save_external_result(ExternalResult("peer", "peer.json", record.data.scored, record.metrics), tmp_path)
    row = parse_csv(run_report(name="ablation.csv"))[-1]
    assert (row["neck"], row["mAP50"], row["GFLOPs"], row["runs"]) == ("peer *", "10.0", "", "")
    assert get_columns(run_report(), "Method", "SE") == [("YOLOv5n", ""), ("+ SE", "✓"), (r"peer \*", "–")]


def test_copied_run_is_not_counted_as_another_seed(add_run, run_report, tmp_path):
    add_run(0.1)
    add_run(0.3)
    shutil.copytree(tmp_path / "runs/run1", tmp_path / "runs/spare")
    markdown = run_report()
    assert get_columns(markdown, "mAP50") == ["20.0 ± 14.1"]
    assert "spare is the same run as run1" in markdown


def test_rows_that_score_below_margin_are_not_equivalent(add_run, run_report):
    for neck, seed in product(("none", "se"), range(3)):
        add_run(0, {"neck": neck}, seed=seed)
    assert get_columns(run_report("--margin", "", name="verdicts.md"), "Verdict") == ["unresolved"]


def test_each_metric_is_a_column_and_a_missing_one_is_a_dash(add_run, run_report):
    add_run(metrics={"map75": 0.1, "map_small": None, "map_medium": 0.2, "map_large": 0.3})
    assert get_columns(run_report(), "mAP75", "AP small", "AP medium", "AP large") == [("10.0", "–", "20.0", "30.0")]


def test_only_latest_latency_measurement_is_shown(add_run, run_report):
    for head, device, timed in (("p3", "A", "2"), ("p2", "B", "1"), ("p2_dyhead", "A", "0"), ("p3_dyhead", "A", "2")):
        add_run(choices={"head": head}, latency=make_latency(device=device, timed=timed))
    assert get_columns(run_report(), "FPS") == ["100.0", "–", "–", "100.0"]


def test_speed_note_names_precision_and_eager_rows(add_run, run_report):
    protocol = {"device": "GPU", "threads": None, "cuda_graphs": True, "precision": "float32 with TF32 convolutions"}
    for head, method in (("p3", "cuda_graph"), ("p2", "eager")):
        add_run(choices={"head": head}, latency=make_latency(method, **protocol))
    markdown = run_report()
    assert "float32 with TF32 convolutions, batch 1, PyTorch on GPU, CUDA graph replay" in markdown
    assert "capture is not possible: + P2 head." in markdown


def test_cumulative_rows_are_compared_with_baseline_and_previous_row(add_run, run_report):
    rows = [(3, "se", {"head": "p2", "neck": "se"}, 0.05), (2, "c3", {"head": "p2"}, 0.05), (1, "baseline", {}, 0)]
    for row_number, name, choices, gain in rows:
        for seed, seed_score in enumerate((0.4, 0.5, 0.6)):
            noise = 1e-4 * ((seed + row_number) % 3 - 1)
            add_run(seed_score + gain + noise, choices, config={"row": name, "row_number": row_number}, seed=seed)
    assert get_columns(run_report(name="verdicts.md"), "Method", "Reference", "Verdict", "Δ mAP50–95", "n") == [
        ("c3", "YOLOv5n", "better", "+5.0", "3 paired"),
        ("se", "YOLOv5n", "better", "+5.0", "3 paired"),
        ("se", "c3", "equivalent", "+0.0", "3 paired"),
    ]
    verdicts = get_columns(run_report("--margin", "0.01", name="verdicts.md"), "Verdict")
    assert verdicts[2].startswith("unresolved (about")
    assert "& unresolved &" in run_report(name="verdicts.tex")


def test_module_is_compared_with_control_of_equal_epochs(add_run, run_report):
    for (neck, epochs), seed in product([*product(("none", "se"), (1, 30)), ("se", 50)], range(3)):
        add_run(0.1 + epochs / 100 + 0.01 * seed, {"neck": neck}, config={"epochs": epochs}, seed=seed)
    headings = ("Method", "Reference", "Δ mAP50–95")
    assert get_columns(run_report(name="verdicts.md"), *headings) == [
        ("YOLOv5n (30 epochs)", "YOLOv5n (1 epoch)", "+29.0"),
        ("+ SE (1 epoch)", "YOLOv5n (1 epoch)", "+0.0"),
        ("+ SE (30 epochs)", "YOLOv5n (30 epochs)", "+0.0"),
        ("+ SE (50 epochs)", "+ SE (1 epoch)", "+49.0"),
    ]
    markdown = run_report("--baseline", "epochs=30", name="verdicts.md")
    assert ("YOLOv5n (1 epoch)", "YOLOv5n (30 epochs)", "-29.0") in get_columns(markdown, *headings)


def test_learning_rate_sweep_changes_no_existing_comparison(add_run, run_report):
    def add_rows(rows, **options):
        for (index, choices), seed in product(enumerate(rows), range(3)):
            add_run(0.3 + 0.02 * index + 0.004 * ((seed * (index + 1)) % 3), choices, seed=seed, **options)

    def read_verdicts():
        return {tuple(row.values()) for row in parse_csv(run_report(name="verdicts.csv"))}

    add_rows([{}, {"head": "p2"}, {"head": "p2", "neck": "se"}])
    before = read_verdicts()
    for lr in (0.001, 0.002):
        add_rows([{}], changes={"recipe.lr": lr})
    add_rows([{"neck": "adaptive"}], config={"epochs": 77})
    after = read_verdicts()
    assert len(before) == 3 and before < after and len(after) == 5
    assert "same training settings: + Adaptive fusion (77 epochs)" in run_report(name="verdicts.md")


def test_only_shared_seeds_are_paired(add_run, run_report):
    for head, seeds in (("p3", (0, 1, 2)), ("p2", (1, 2)), ("p2_dyhead", (5, 6, 7)), ("p3_dyhead", (0,))):
        for seed in seeds:
            add_run(0.1 * seed + 0.01 * len(head), {"head": head}, seed=seed)
    markdown = run_report(name="verdicts.md")
    assert get_columns(markdown, "n", "Δ mAP50–95") == [("2 paired", "+0.0"), ("3", "+57.0"), ("1", "+7.0")]
    assert get_columns(markdown, "Verdict")[2] == "noise unknown"
    assert "Unmatched seeds are excluded" in markdown


@pytest.fixture
def grid_study(add_run, tmp_path):
    for model, neck, score in (("a", "none", 0.1), ("a", "se", 0.2), ("b", "none", 0.5), ("b", "se", 0.4)):
        add_run(score, {"model": model, "neck": neck})
    return tmp_path


def test_grid_of_models_has_effects_and_comparison_tables(grid_study, run_report):
    assert get_columns(run_report(name="effects.md"), "Effect", "Δ mAP50–95") == [
        ("b", "+30.0"),
        ("SE", "+0.0"),
        ("b × SE", "-20.0"),
    ]
    rows = get_columns(run_report(name="comparison.md"), "Model", "Modifications")
    assert rows == [("a", "–"), ("a", "SE"), ("b", "–")]
    assert parse_csv(run_report(name="effects.csv"))[2]["effect"] == "model=b × neck=se"
    assert [row["with"] for row in parse_csv(run_report(name="comparison.csv"))] == ["", "neck=se", ""]


def test_every_builtin_option_and_experiment_row_has_a_display_name():
    for group in (*GROUPS, "callbacks"):
        assert {path.stem for path in ROOT.glob(f"conf/{group}/*.yaml")} == OPTION_NAMES[group].keys()
    for path in ROOT.glob("experiments/*.yaml"):
        experiment = yaml.safe_load(path.read_bytes())
        assert experiment["names"].keys() == experiment["rows"].keys() - {"baseline"}
    config = compose_spec("experiment=sed_yolo-full").config
    assert config.row_label == "SED-YOLO" and "row_label" not in get_identity_config(config)


def test_custom_names_are_stored_and_displayed_but_not_exported(add_run, run_report):
    for choices in ({}, {"neck": "bifpn"}, {"loss": "inner"}, {"neck": "bifpn", "loss": "inner"}):
        add_run(choices=choices)
    csv_before = [run_report(name=f"{kind}.csv") for kind in ("ablation", "verdicts", "per_class", "effects")]
    run_report("--name", "neck=bifpn", "BiFPN", "--name", "loss=inner", "Inner-IoU")
    latex = run_report("--name", "row=neck=bifpn loss=inner", "Ours", "--ours", "Ours", name="ablation.tex")
    assert "\nMethod & BiFPN & Inner-IoU & P &" in latex and "(HBB) and the COCO protocol" in latex
    assert get_columns(run_report(), "Method") == ["YOLOv5n", "+ BiFPN", "+ Inner-IoU", "Ours"]
    assert [run_report(name=f"{kind}.csv") for kind in ("ablation", "verdicts", "per_class", "effects")] == csv_before

    assert get_columns(run_report("--name", "neck=bifpn", ""), "Method")[1] == "+ bifpn"
    with pytest.raises(SystemExit, match="has no 'neck=bfpn'; did you mean 'neck=bifpn'"):
        run_report("--name", "neck=bfpn", "BiFPN")


def test_equal_display_names_are_made_unique(add_run, run_report):
    for choices in ({}, {"neck": "se"}, {"head": "p2"}):
        add_run(choices=choices)
    assert {"SE (neck=se)", "SE (head=p2)"} < parse_markdown_table(run_report("--name", "head=p2", "SE"))[0].keys()
    assert get_columns(run_report(name="verdicts.md"), "Method") == ["+ SE (neck=se)", "+ SE (head=p2)"]


def test_rows_are_labeled_by_callbacks_and_validation_interval(add_run, run_report):
    add_run()
    for patience, interval in ((3, None), (5, None), (3, 2)):
        add_run(config={"callbacks": {"early_stopping": {"patience": patience}}, "val_interval": interval})
    assert get_columns(run_report(name="verdicts.md"), "Method") == [
        "YOLOv5n (early stopping, patience 3)",
        "YOLOv5n (early stopping, patience 5)",
        "YOLOv5n (early stopping, patience 3, validation interval 2)",
    ]
    assert "Start time" not in run_report("--baseline", "callbacks=early_stopping")


def test_setup_paragraph_states_recorded_settings_and_exceptions(add_run, run_report, template):
    recipe = compose_spec("recipe=yolov9").config.recipe
    config = {"recipe": recipe, "epochs": 300, "weights": "/models/start.pt"}
    fields = {"training": replace(template.training, crop=0), "seed": 0}
    add_run(config=config, **fields)
    setup = run_report(name="setup.md")
    for expected in (
        "from the pretrained weights start.pt for up to 300 epochs with a batch size of 16",
        "accumulated over 4 batches",
        "Nesterov SGD, with a momentum of 0.937 and a weight decay of 0.0005",
        "0.01 is warmed up for the longer of 3 epochs and 100 steps and decays linearly to 0.0001.",
        "mosaic (p = 1), MixUp (p = 0.15), random scaling (±90%), random translation (±10%)",
        "at the best epoch on the validation set",
        "trained once",
    ):
        assert expected in setup
    assert "vertical" not in setup and "collages" not in setup and "except" not in setup

    add_run(choices={"model": "ssd"}, config=config | {"recipe": replace(recipe, lr=0.0003), "weights": None}, **fields)
    assert "except that some use learning rate 0.0003 or training from scratch." in run_report(name="setup.tex")


@pytest.mark.parametrize("step_count", [30, 300])
def test_setup_paragraph_says_if_the_warmup_never_ends(add_run, run_report, template, step_count):
    add_run(training=replace(template.training, steps=step_count))
    assert ("ends before the warm-up" in run_report(name="setup.md")) == (step_count == 30)


def test_tuned_rows_are_labeled_and_matched_across_schedules_without_their_values(add_run, run_report):
    tuning = TuningSummary(space={"recipe.lr": "interval(0,1)"}, trial_count=8, metric="map", trials_file="trials")
    for index, (epochs, neck) in enumerate(product((2, 20), ("none", "se")), 1):
        add_run(choices={"neck": neck}, changes={"recipe.lr": index}, config={"epochs": epochs, "tuning": tuning})
    assert get_columns(run_report(name="schedules.md"), "Method", "Reference") == [("+ SE", "YOLOv5n")]
    assert "For each method, we choose the learning rate in 8 trials" in run_report(name="setup.md")


def test_schedule_table_classifies_each_effect(add_run, run_report):
    effects = {"ciou": (0, 0), "giou": (4, 4), "diou": (4, 1), "eiou": (4, -3), "siou": (2, 5), "wiou": (0, 3)}
    for index, (loss, gains) in enumerate((effects | {"nwd": (0, 0)}).items()):
        for (epochs, gain), seed in product(zip((2, 20), gains), range(3)):
            noise = 0.01 * math.sin(index * epochs * (seed + 1))
            add_run((10 + epochs + seed + gain + noise) / 100, {"loss": loss}, config={"epochs": epochs}, seed=seed)
    assert get_columns(run_report(name="schedules.md"), "Method", "Reference", "Trend", "Change") == [
        ("+ GIoU", "YOLOv5n", "holds", "+0.0"),
        ("+ DIoU", "YOLOv5n", "shrinks", "-3.0"),
        ("+ EIoU", "YOLOv5n", "reverses", "-7.0"),
        ("+ SIoU", "YOLOv5n", "grows", "+3.0"),
        ("+ WIoU", "YOLOv5n", "emerges", "+3.0"),
        ("+ NWD", "YOLOv5n", "no effect", "+0.0"),
    ]


@pytest.mark.parametrize(
    ("long_gains", "first_long_seed", "expected_trend"),
    [((5, 0, 1), 0, "unresolved"), ((5, 4, 3), 0, "persists"), ((5, 4, 3), 3, "noise unknown")],
)
def test_loss_of_significance_is_not_a_shrinking_effect(
    add_run, run_report, tmp_path, long_gains, first_long_seed, expected_trend
):
    short_gains = (4.0, 4.2, 3.9)
    for epochs, gains, first_seed in ((2, short_gains, 0), (20, long_gains, first_long_seed)):
        for seed, gain in enumerate(gains, first_seed):
            add_run(0.1 * seed + 0.1, config={"epochs": epochs}, seed=seed)
            add_run(0.1 * seed + 0.1 + gain / 100, {"neck": "se"}, config={"epochs": epochs}, seed=seed)
    (row,) = parse_csv(run_report(name="schedules.csv"))
    assert row["trend"] == expected_trend
    if not first_long_seed:
        assert float(row["p (Holm)"]) == pytest.approx(ttest_rel(long_gains, short_gains).pvalue)

    results = compute_section_results(read_study(tmp_path).sections[0])
    (axes,) = draw_schedule_effects(results.section, results.trends).figure.axes
    expected_points = [(2, fmean(short_gains)), (20, fmean(long_gains))]
    assert axes.containers[0][0].get_xydata() == pytest.approx(np.array(expected_points))


@pytest.fixture
def special_name_study(add_run, template, tmp_path):
    per_class = dict.fromkeys(SPECIAL_NAMES, next(iter(template.metrics.per_class.values())))
    for name in SPECIAL_NAMES:
        add_run(config={"row": name}, metrics={"per_class": per_class})
    return tmp_path


@pytest.mark.parametrize(
    ("kind", "key", "names"),
    [("ablation", "row", SPECIAL_NAMES), ("verdicts", "row", SPECIAL_NAMES[1:]), ("per_class", "class", SPECIAL_NAMES)],
)
def test_user_text_is_literal_in_markdown_and_csv(special_name_study, run_report, kind, key, names):
    inline_contents = []
    for token in MarkdownIt().enable("table").parse(run_report(name=f"{kind}.md")):
        inline_contents.append([(child.type, child.content) for child in token.children or ()])
    assert all([("text", name)] in inline_contents for name in SPECIAL_NAMES)
    rows = parse_csv((special_name_study / f"{kind}.csv").read_text(encoding="utf-8-sig"))
    assert [row[key] for row in rows] == [f"'{name}" if name[0] in "=@" else name for name in names]
    assert not any(heading.startswith(("=", "@")) for heading in rows[0])


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler")
def test_latex_compiles_and_user_text_is_literal(special_name_study, run_report):
    study = special_name_study
    run_report()
    (study / "minimal.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\pdfpagewidth=50cm\begin{document}\input{ablation}\end{document}"
    )
    for name in ("tables", "minimal"):
        process = subprocess.run(
            ["pdflatex", "-halt-on-error", name], cwd=study, capture_output=True, stdin=subprocess.DEVNULL
        )
        assert process.returncode == 0, process.stdout.decode(errors="replace")[-1000:]
        assert f"newlabel{{tab:{study.name}-ablation}}{{{{" in (study / f"{name}.aux").read_text()
        text = subprocess.check_output(["pdftotext", "-layout", f"{name}.pdf", "-"], cwd=study, text=True)
        for expected in ("a|b", "<b>x</b>", "[a](b)", "&amp;", "=1+1", "50% $x", "#1 {", "[U+4E2D] a--b"):
            assert expected in text


@pytest.mark.parametrize(("text", "reason"), [("{", "not a readable run record"), ('{"format": 99}', "newer nadirlab")])
def test_unreadable_record_is_named_and_skipped(add_run, run_report, tmp_path, text, reason):
    add_run(0.25)
    add_run(choices={"neck": "se"})
    (tmp_path / "runs/run1/run.json").write_text(text)
    markdown = run_report()
    assert get_columns(markdown, "mAP50") == ["25.0"]
    assert "run1" in markdown and reason in markdown


@pytest.mark.parametrize("foreign_name", ["notes.txt", "runs/detect/train/args.yaml", "runs/1/run.json"])
def test_report_rejects_non_study_directory_without_writing(tmp_path, run_report, foreign_name):
    (tmp_path / foreign_name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / foreign_name).write_text("{}")
    (tmp_path / "comparison.csv").write_text("model,mAP\n")
    files_before = read_file_tree(tmp_path)
    with pytest.raises(SystemExit, match="is not a study"):
        run_report("--overwrite", "--margin", "1")
    assert read_file_tree(tmp_path) == files_before


@pytest.mark.parametrize("name", ["ablation.tex", "tables.tex", "verdicts.csv"])
def test_report_replaces_edited_or_foreign_file_only_with_overwrite(add_run, run_report, tmp_path, name):
    add_run()
    run_report()
    (tmp_path / name).write_text("mine")
    add_run(choices={"neck": "se"})
    files_before = read_file_tree(tmp_path)
    with pytest.raises(SystemExit, match=f"{name} exists.*--overwrite"):
        run_report("--margin", "1")
    assert read_file_tree(tmp_path) == files_before
    assert run_report("--overwrite", name=name) != "mine"


def test_sweep_keeps_user_files_and_writes_other_outputs(add_run, tmp_path, capsys):
    (tmp_path / "ablation.md").write_text("created before the first sweep")
    (tmp_path / "per_class.csv").mkdir()
    prepare_study(tmp_path, None)
    add_run(0.25)
    write_ablation(tmp_path)
    (tmp_path / "ablation.tex").write_text("edited")
    add_run(0.75, {"neck": "se"})
    write_ablation(tmp_path)
    build_report(tmp_path, workers=None, figures=False)

    captured = capsys.readouterr()
    assert get_columns(captured.out, "mAP50") == ["25.0", "75.0"]
    assert "Written to" not in captured.out
    (notice,) = captured.err.splitlines()
    assert "ablation.md, ablation.tex, per_class.csv" in notice and "--overwrite" in notice
    assert (tmp_path / "ablation.md").read_text() == "created before the first sweep"
    assert (tmp_path / "ablation.tex").read_text() == "edited"
    assert len(parse_csv((tmp_path / "ablation.csv").read_text())) == 2


def test_only_unmodified_outdated_tables_are_deleted(grid_study, run_report):
    run_report()
    (grid_study / "effects.tex").write_text("edited")
    shutil.rmtree(grid_study / "runs/run3")
    run_report("--overwrite")
    assert [path.name for path in grid_study.glob("effects.*")] == ["effects.tex"]


def test_moved_study_keeps_its_hashes(add_run, run_report, tmp_path, tmp_path_factory, capsys):
    add_run(0.25)
    add_run(0.75, {"neck": "se"})
    run_report()
    moved_study = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "study")
    run_cli(capsys, "report", "--tables", moved_study, "--metric", "map50")
    assert "Δ mAP50 " in (moved_study / "verdicts.md").read_text(encoding="utf-8")
    assert not (moved_study / "backup").exists()


def test_study_without_hashes_is_reported_and_changed_files_are_backed_up(add_run, run_report, tmp_path):
    add_run()
    expected = run_report()
    shutil.rmtree(tmp_path / ".outputs")
    (tmp_path / "ablation.md").write_text("earlier report")
    (tmp_path / "comparison.csv").write_text("mine")
    (tmp_path / "backup").mkdir()
    (tmp_path / "backup/ablation.md").write_text("my backup")

    assert run_report() == expected
    backups = {path.name: path.read_text() for path in tmp_path.glob("backup/*")}
    assert backups == {"ablation.md": "my backup", "ablation-2.md": "earlier report"}
    assert (tmp_path / "comparison.csv").read_text() == "mine"
    (tmp_path / "ablation.md").write_text("edited afterwards")
    with pytest.raises(SystemExit, match="--overwrite"):
        run_report()
