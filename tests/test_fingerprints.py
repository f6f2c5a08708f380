import csv
import importlib.machinery
import os
import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest
from support import ROOT, compose_spec, run_command, train_run

import nadirlab
from nadirlab.code_versions import compute_code_digest, module_source
from nadirlab.code_versions.reachability import hash_reachable_code
from nadirlab.code_versions.release import MANIFEST_PATH, NUMERICS_VERSION
from nadirlab.config.identity import get_identity_config
from nadirlab.errors import ConfigError
from nadirlab.runs.storage import load_record
from nadirlab.serialization import compute_digest

FILES = {
    "blocks.py": '''"""Blocks."""
import math
import torch.nn.functional as F
from torch.nn import ReLU as Act

import helpers.shapes as shapes
from helpers import halve
from more import *

SCALE = 2
SPARE = 3


class Base:
    size = 1


class Gate(Base):
    """A gate."""

    def __init__(self, width, depth):
        self.shape = width, depth

    def forward(self, x):
        from late import last

        if x.ndim != 4:
            message = f"expected 4 axes, got {x.ndim}"
            raise ValueError(message)
        assert len(x), "empty batch"
        print("running the gate")
        low, high = [x * gain for gain in (1, 9)]
        x = low - high
        return last(Act()(F.relu(halve(x) * SCALE + shapes.square(x) + starred(x))))  # all of them


class Other:
    value = math.pi
''',
    "helpers/__init__.py": "from .sums import halve\n",
    "helpers/sums.py": "def halve(x):\n    return x / 2\n\ndef double(x):\n    return x * 2\n",
    "helpers/shapes.py": "def square(x):\n    return x**2\n\ndef cube(x):\n    return x**3\n",
    "more.py": "def starred(x):\n    return x + 4\n",
    "late.py": "def last(x):\n    return x - 5\n",
}


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("blocks.py", "size = 1", "size = 2", ["blocks.Base"]),
        ("blocks.py", "SCALE = 2", "SCALE = 4", ["blocks.SCALE"]),
        ("blocks.py", "ReLU as", "SiLU as", ["blocks.Gate"]),
        ("blocks.py", "class Other", "Gate.size = 3\nclass Other", ["blocks.<module>"]),
        ("helpers/sums.py", "/ 2", "/ 3", ["helpers.sums.halve"]),
        ("helpers/shapes.py", "**2", "**4", ["helpers.shapes.square"]),
        ("more.py", "4", "5", ["more.starred"]),
        ("late.py", "5", "6", ["late.last"]),
        ("blocks.py", "low - high", "high - low", ["blocks.Gate"]),
        ("blocks.py", "low, high =", "high, low =", ["blocks.Gate"]),
        ("blocks.py", "width, depth", "depth, width", ["blocks.Gate"]),
        ("blocks.py", "!= 4", "!= 3", ["blocks.Gate"]),
        ("blocks.py", "low", "SPARE", []),
        ("blocks.py", "gain", "factor", []),
        ("helpers/sums.py", "x", "features", []),
        ("blocks.py", "expected 4 axes, got {x.ndim}", "bad shape {x.shape}", []),
        ("blocks.py", "empty batch", "no images", []),
        ("blocks.py", "running the gate", "gate", []),
        ("blocks.py", "(self, x):", "(self, x: float) -> float:", []),
        ("blocks.py", "math.pi", "math.e", []),
        ("blocks.py", "class Other", "import os\nclass New(Gate):\n    x = os.sep\nclass Other", []),
        ("blocks.py", "class Other", "if __name__ == '__main__':\n    print(Gate())\nclass Other", []),
        ("blocks.py", "A gate.", "Another docstring.", []),
        ("blocks.py", "))))  # all of them", ")\n)))", []),
        ("blocks.py", "\n", "\r\n", []),
        ("blocks.py", '"""Blocks', '\ufeff"""Blocks', []),
        ("helpers/sums.py", "* 2", "* 3", []),
        ("helpers/shapes.py", "**3", "**4", []),
    ],
)
def test_hashes_change_only_for_edits_that_can_affect_results(tmp_path, monkeypatch, name, old, new, expected):
    def hash_files(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_bytes(text.encode())
        for function in (module_source.find_module_spec, module_source.parse_module, module_source._parse_definition):
            function.cache_clear()
        try:
            return hash_reachable_code([], ["blocks.Gate"])
        finally:
            for module in ("helpers", "helpers.sums"):
                sys.modules.pop(module, None)

    monkeypatch.syspath_prepend(tmp_path)
    assert old in FILES[name]
    before, after = hash_files(FILES), hash_files(FILES | {name: FILES[name].replace(old, new)})
    assert [key for key in after if before.get(key) != after[key]] == expected


def test_search_terminates_on_star_import_of_dynamic_module(tmp_path, monkeypatch):
    (tmp_path / "dynamic").mkdir()
    (tmp_path / "dynamic/__init__.py").write_text("from dynamic.later.on import *\nclass Gate:\n    size = starred")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "dynamic", types.ModuleType("dynamic"))
    sys.modules["dynamic"].__spec__ = importlib.machinery.PathFinder.find_spec("dynamic")
    assert list(hash_reachable_code([], ["dynamic.Gate"])) == ["dynamic.Gate"]


@pytest.mark.parametrize("root", ["nadirlab.file_io.atomic_wrte", "nadirlab.file_oi.atomic_write"])
def test_unresolved_root_is_an_error(root):
    with pytest.raises(ConfigError, match=f"{root} does not resolve"):
        compute_code_digest(root)


def test_manifest_matches_source():
    expected = runpy.run_path(str(ROOT / "scripts/update_manifest.py"))["format_manifest"]()
    changed = set(expected.splitlines()) ^ set(MANIFEST_PATH.read_text().splitlines())
    assert not changed, "the source has changed; see scripts/update_manifest.py"


def test_digest_changes_with_a_user_edit_and_not_with_a_refactored_release(tmp_path, monkeypatch):
    for name in ("src/nadirlab", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"), os.pathsep)
    root = "nadirlab.file_io.save_arrays"

    def compute_copy_digest():
        program = f"from nadirlab.code_versions import compute_code_digest; print(compute_code_digest({root!r}))"
        return run_command([sys.executable, "-c", program], cwd=tmp_path).stdout.strip()

    path = tmp_path / "src/nadirlab/file_io.py"
    path.write_text(path.read_text().replace("atomic_write", "write_atomically"))
    assert compute_copy_digest() != compute_code_digest(root)
    run_command([sys.executable, "scripts/update_manifest.py"], cwd=tmp_path)
    assert compute_copy_digest() == compute_code_digest(root)


NUMERIC_CODE = (
    *("blocks", "boxes", "losses", "models", "evaluation", "data.transforms", "data.datasets"),
    *("training.flat", "training.step", "training.opt", "training.mod", "training.ema", "training.sch", "training.val"),
)
CODE_WITHOUT_EFFECT_ON_METRICS = (
    *("models.contract_checks", "models.precision", "evaluation.complexity", "evaluation.predictions.save"),
    *("models.factory.iterate_targets", "evaluation.analysis", "evaluation.bootstrap", "evaluation.coco.compute_tide"),
)


@pytest.mark.parametrize(
    ("overrides", "loss_by_version"),
    [
        ("model=yolov9t backbone=sac neck=se_adaptive head=p2_dyhead loss=wiou attention=ema", {1: 16.560}),
        ("model=yolov7 recipe=yolov5 protocol=yolo data.tile=256 data.overlap=32", {1: 0.14623}),
        ("model=retinanet protocol=dota", {1: 5.2441}),
    ],
)
def test_fingerprint_covers_all_called_code_and_numerics_match_their_version(
    quick, tmp_path, overrides, loss_by_version
):
    called_code = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called_code.add(frame.f_code))
    try:
        record, run_directory = train_run(tmp_path, *quick, "imgsz=64", "precision=32-true", *overrides.split())
    finally:
        sys.setprofile(None)
    package_directory, called_names = Path(nadirlab.__file__).parent, set()
    for code in called_code:
        path, definition = Path(code.co_filename), code.co_qualname.split(".")[0]
        if path.is_relative_to(package_directory) and not definition.startswith(("<", "__annotate__")):
            name = ".".join([*path.relative_to(package_directory).with_suffix("").parts, definition])
            if name.startswith(NUMERIC_CODE) and not name.startswith(CODE_WITHOUT_EFFECT_ON_METRICS):
                called_names.add(f"nadirlab.{name}")
    assert len(called_names) > 30
    assert called_names - record.definitions.keys() == set()
    assert not {"nadirlab.blocks.attention.CBAM", "nadirlab.losses.box.siou"} & record.definitions.keys()

    (epoch,) = csv.DictReader((run_directory / "curves.csv").read_text().splitlines())
    loss = sum(float(value) for key, value in epoch.items() if key.startswith("loss/"))
    assert loss == pytest.approx(loss_by_version[NUMERICS_VERSION], rel=2e-3), "increase NUMERICS_VERSION"


def test_config_fingerprint_of_format_1_is_reproduced(quick):
    (run_directory,) = ROOT.glob("tests/released/format1/runs/*")
    model = ["model.widths=[8,8,8,8,8]", "model.depths=[1,1,1,1]", "neck=se"]
    later_keys = ["recipe.transpose=0", "recipe.hold=0", "recipe.collage=0", "recipe.rarity=0"]
    config = compose_spec(*quick, *model, *later_keys).config
    assert compute_digest(get_identity_config(config)) == load_record(run_directory).fingerprints.config
