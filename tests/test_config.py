"""Composing configs from overrides and experiment files."""

import sys
from contextlib import suppress
from dataclasses import replace

import hydra
import pytest
from support import ROOT, compose_spec, get_composer, run_cli

from nadirlab.cli import main
from nadirlab.config.composition import Composer
from nadirlab.errors import ConfigError


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ("epoch=3", "there is no key epoch; did you mean epochs?"),
        ("recipe.lrr=0.1", "did you mean recipe.lr?"),
        ("+recipe.lrr=0.1", "there is no key recipe.lrr"),
        ("+strategy=ddp", "there is no key strategy"),
        ("neck=see", "neck=see does not exist; choose from adaptive, none, se"),
        ("experiment=sed_yolo-ful", "does not exist"),
        ("experiment=glob(nothing*)", "matches nothing"),
        ("epochs=many", "epochs: Value 'many'"),
        ("epochs=0", "at least 1"),
        ("imgsz=300", "multiple of 32"),
        ("recipe.lr=nan", "above 0"),
        ("study=../up", "without slashes"),
        ("backbone=timm", "backbone.name needs a value"),
        ("seed=range(0,100000000)", "more than 10000 runs"),
        ("wandb.project=my(data)", "quote special characters"),
        ("~neck", "cannot be removed"),
        ("recipe.lr=interval(0,1)", "continuous range"),
        ("hydra/launcher=basic,joblib", "cannot be swept"),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=0", "at least 1"),
        ("hydra/launcher=joblib hydra.launcher.temp_folder=x", "no effect"),
        ("hydra/launcher=slurm hydra.launcher.nodes=2", "devices=N"),
    ],
)
def test_bad_overrides_are_refused(overrides, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        get_composer().compose_runs(overrides.split())


@pytest.mark.parametrize(
    "path", ["données (2)/中", r"C:\Users\O'Neill\my set", "\\\\server\\share\\", "~/a=b [c]", "007"]
)
def test_path_override_is_not_parsed(path):
    assert compose_spec("data=custom", f"data.root={path}").config.data.root == path


def test_comma_sweeps_paths_unless_the_path_exists(tmp_path):
    (tmp_path / "a, b").mkdir()
    for value, expected_paths in (
        ("é,null,b", ["é", None, "b"]),
        (tmp_path / "a, b", [str(tmp_path / "a, b")]),
        ("'é,b'", ["é,b"]),
    ):
        assert [spec.config.weights for spec in get_composer().compose_runs([f"weights={value}"])] == expected_paths


def test_several_values_need_the_sweep_flag():
    with pytest.raises(ConfigError, match="add -m"):
        get_composer().compose_runs(["neck=se,none"], allows_sweep=False)


def test_demo_schedule_does_not_apply_to_other_data():
    demo, simd = compose_spec().config, compose_spec("data=simd").config
    assert (simd.imgsz, simd.epochs) == (640, 100) != (demo.imgsz, demo.epochs)


@pytest.mark.parametrize(
    ("overrides", "choices", "changes"),
    [
        ("neck=none +attention@neck.attention=se", {"neck": "se"}, {}),
        ("head.levels=[p2,p3,p4,p5]", {"head": "p2"}, {}),
        ("neck=se neck.attention.reduction=4", {"neck": "se"}, {"neck.attention.reduction": 4}),
        ("recipe.lr=0.1", {"recipe": "default"}, {"recipe.lr": 0.1}),
    ],
)
def test_labels_come_from_the_resolved_config(overrides, choices, changes):
    spec = compose_spec(*overrides.split())
    assert choices.items() <= spec.choices.items()
    assert spec.changes == changes


def test_other_neck_attention_is_recorded_as_a_change():
    spec = compose_spec("+attention@neck.attention=cbam")
    assert spec.choices["neck"] != "se"
    assert spec.changes["neck.attention._target_"] == "nadirlab.blocks.CBAM"


def test_command_line_overrides_the_experiment():
    specs = get_composer().compose_runs(["experiment=glob(improved_yolov9-*)", "model=yolov9t", "epochs=3"])
    assert sorted(spec.config.row for spec in specs) == ["baseline", "c3", "giou", "p2", "se"]
    assert {(spec.choices["model"], spec.config.epochs, spec.config.batch) for spec in specs} == {("yolov9t", 3, 4)}


def test_every_experiment_row_composes():
    specs = get_composer().compose_runs(["experiment=glob([improved*,sed*])"])
    assert {spec.config.study for spec in specs} == {path.stem for path in (ROOT / "experiments").glob("*.yaml")}


def test_misspelled_experiment_key_is_refused(tmp_path):
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/mine.yaml").write_text("\ufeffrows:\r\n  fast: {recipe.lrr: 0.1}\r\n", encoding="utf-8")
    with pytest.raises(ConfigError, match="lrr"):
        Composer(str(tmp_path)).compose_runs(["experiment=mine-fast"])


def test_option_with_a_builtin_name_is_refused(tmp_path):
    (tmp_path / "attention").mkdir()
    (tmp_path / "attention/se.yaml").write_text("_target_: mine.SE")
    with pytest.raises(ConfigError, match="rename it"):
        Composer(str(tmp_path))


def test_cfg_flag_is_refused_for_a_sweep(capsys):
    with pytest.raises(SystemExit, match="leave out -m"):
        run_cli(capsys, "train", "-m", "neck=se,none", "--cfg", "job")


def test_changes_list_only_what_the_command_line_set():
    assert compose_spec("recipe=yolov5").changes == {}
    assert compose_spec("recipe=yolov5", "recipe.hold=0.5").changes == {"recipe.hold": 0.5}
    assert compose_spec("recipe.hold=0").changes == {"recipe.hold": 0}
    assert compose_spec("recipe=yolov5", "~recipe.albumentations.CLAHE").changes == {
        "recipe.albumentations.CLAHE.p": None
    }


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--help"], "attention: cbam"),
        (["study=é", "--cfg", "job", "experiment=sed_yolo-sac"], "study: é"),
        (["hydra/launcher=slurm", "-c", "hydra", "-p", "hydra.launcher"], "mem_gb: 32"),
    ],
)
def test_hydra_prints_information(capsys, monkeypatch, arguments, expected_text):
    monkeypatch.setattr(sys, "argv", ["nadirlab"])
    with suppress(SystemExit):  # Hydra exits after --help
        main(["train", *arguments])
    assert expected_text in capsys.readouterr().out


def test_sweep_is_the_product_in_override_order():
    specs = get_composer().compose_runs(["seed=range(2)", "epochs=3", "neck=glob(*,exclude=*ada*)"])
    assert [spec.label for spec in specs] == [f"seed={seed} neck={neck}" for seed in (0, 1) for neck in ("none", "se")]


def test_deleted_experiment_row_is_forgotten(tmp_path):
    (tmp_path / "experiments").mkdir()
    for rows, expected_names in (("{a: {}, b: {}}", ["a", "b"]), ("{b: {}}", ["b"])):
        (tmp_path / "experiments/edited.yaml").write_text(f"rows: {rows}")
        specs = Composer(str(tmp_path)).compose_runs(["experiment=glob(edited-*)"])
        assert [spec.config.row for spec in specs] == expected_names


def test_callers_hydra_instance_is_preserved(tmp_path):
    (tmp_path / "application.yaml").write_text("value: 1")
    with hydra.initialize_config_dir(str(tmp_path)):
        assert Composer().compose_runs(["epochs=3"])[0].config.epochs == 3
        assert hydra.compose("application").value == 1


@pytest.mark.parametrize("override", ["neck=se", "+attention.seed=${seed}"])
def test_each_seed_of_a_sweep_equals_its_own_composition(override):
    specs = get_composer().compose_runs(["seed=3,0", "attention=se", override])
    for seed, spec in zip((3, 0), specs, strict=True):
        assert spec == replace(compose_spec(f"seed={seed}", "attention=se", override), label=f"seed={seed}")
