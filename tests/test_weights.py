import pickle
import sys
import types
from pathlib import Path

import pytest
import torch
from support import build_test_detector, compose_spec, train_run
from torch import nn

from nadirlab.data.imagery.preprocessing import ImagePreprocessor
from nadirlab.errors import DataError
from nadirlab.models.factory import build_detector
from nadirlab.models.weights.module_types import list_module_types
from nadirlab.models.weights.restricted_pickle import read_weights
from nadirlab.models.weights.weight_import import load_weights
from nadirlab.training.checkpoint import save_checkpoint


def save_test_checkpoint(path, *overrides):
    source = build_test_detector(*overrides, "seed=1")
    for tensor in source.state_dict().values():
        tensor += 1
    save_checkpoint(
        path / "model.ckpt",
        source.state_dict(),
        compose_spec(*overrides).config,
        "abcdefghijklmno",
        ImagePreprocessor(),
        None,
        list_module_types(source),
    )
    return source


@pytest.mark.parametrize("model", ["yolov5n", "yolov9t"])
@pytest.mark.parametrize(
    ("change", "name_part"), [("neck=se", ".attention."), ("attention=ema", "attention."), ("head=p2", ".p")]
)
def test_variant_loads_every_baseline_tensor(tmp_path, model, change, name_part):
    stored = save_test_checkpoint(tmp_path, f"model={model}").state_dict()
    target = build_test_detector(f"model={model}", change)
    loaded = load_weights(target, tmp_path)
    state_dict = target.state_dict()
    tensors = [name for name in stored if not name.endswith("num_batches_tracked")]
    assert sorted(loaded.matched + loaded.adapted) == sorted(tensors) and loaded.skipped == []
    assert all(torch.equal(state_dict[name][-len(stored[name]) :], stored[name]) for name in tensors)
    assert loaded.new == [
        name for name in state_dict if name not in stored and not name.endswith("num_batches_tracked")
    ]
    assert loaded.new and all(name_part in name for name in loaded.new)


def test_other_class_count_reinitializes_only_output_layers(tmp_path):
    save_test_checkpoint(tmp_path, "model=yolov8n")
    loaded = load_weights(build_test_detector("model=yolov8n", classes=3), tmp_path)
    outputs = [f"head.scores.{level}.2.{part}" for level in ("p3", "p4", "p5") for part in ("weight", "bias")]
    assert loaded.new == loaded.skipped == outputs


@pytest.mark.parametrize("bands", [1, 2, 4, 8])
def test_adapted_stem_preserves_response_to_gray_image(tmp_path, bands):
    source = save_test_checkpoint(tmp_path)
    target = build_detector(compose_spec().config, 15, bands)
    assert load_weights(target, tmp_path).adapted == ["backbone.stem.conv.weight"]
    gray = torch.rand(1, 1, 32, 32)
    outputs = [model.backbone.stem.conv(gray.expand(-1, n, -1, -1)) for model, n in ((source, 3), (target, bands))]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-5)


def test_run_loads_weights_and_records_loaded_fraction(quick, tmp_path):
    _, first = train_run(tmp_path, *quick)
    record, second = train_run(tmp_path, *quick, "attention=se", f"weights={first}", "recipe.lr=1e-9", "seed=3")
    assert record.weights.new == ["attention.excite.0.weight", "attention.excite.2.weight"]
    assert record.weights.share == pytest.approx(1 - 256**2 / 8 / record.cost.params, abs=1e-4)
    torch.testing.assert_close(
        *(read_weights(run / "model.ckpt").tensors["spp.merge.conv.weight"] for run in (first, second))
    )


def save_upstream_checkpoint(path, tensors, monkeypatch):
    """Whole modules in half precision, of a class that cannot be imported afterwards."""
    with monkeypatch.context() as patch:
        module = types.ModuleType("models.common")
        module.Layer = type("Layer", (nn.Module,), {"__module__": "models.common"})
        patch.setitem(sys.modules, "models", types.ModuleType("models"))
        patch.setitem(sys.modules, "models.common", module)
        model = module.Layer()
        for name, tensor in tensors.items():
            node = model
            *parents, leaf = name.split(".")
            for parent in parents:
                node = node._modules.setdefault(parent, module.Layer())
            node.register_parameter(leaf, nn.Parameter(tensor.half()))
        torch.save({"model": module.Layer(), "ema": model, "opt": {"data": Path("coco.yaml")}, "epoch": -1}, path)


def save_listed_checkpoint(real_data, listing, directory, monkeypatch):
    """upstream.pt, with random tensors of upstream's names and shapes."""
    keys = real_data.parent / "keys" / f"{listing}.tsv"
    if not keys.exists():
        pytest.skip("no listing of upstream's tensors beside the test data")
    shapes = dict(line.split("\t") for line in keys.read_text().splitlines())
    tensors = {name: torch.rand([int(side) for side in shape.split(",")]).half() for name, shape in shapes.items()}
    save_upstream_checkpoint(directory / "upstream.pt", tensors, monkeypatch)
    return tensors


@pytest.mark.parametrize(
    ("listing", "model", "name_pairs"),
    [
        ("yolo11n", "yolo11n", {"context.units.0.self_attention.position.norm.bias": "model.10.m.0.attn.pe.bn.bias"}),
        ("yolo26n", "yolo26n", {"head.one_to_one.scores.p4.0.1.norm.bias": "model.23.one2one_cv3.1.0.1.bn.bias"}),
        ("yolov8n-obb", "yolov8n task=obb", {"head.angles.p3.2.bias": "model.22.cv4.0.2.bias"}),
        ("yolo26n-obb", "yolo26n task=obb", {"head.one_to_many.angles.p5.2.bias": "model.23.cv4.2.2.bias"}),
        *(
            pytest.param(listing, listing.replace("-", " task="), {}, marks=pytest.mark.slow)
            for listing in (
                *(f"yolo{version}{size}" for version in (11, 26) for size in "sml"),
                *("yolov8s-obb", "yolo11n-obb", "yolo11s-obb", "yolo26s-obb"),
            )
        ),
        ("yolov5s", "yolov5s", {"neck.top_down.p3.block.bypass.norm.bias": "model.17.cv2.bn.bias"}),
        (
            "yolov7",
            "yolov7",
            {
                "neck.down.p4.pooled.conv.weight": "model.77.conv.weight",
                "head.outputs.p4.shift": "model.105.ia.1.implicit",
            },
        ),
        (
            "yolov9-c",
            "yolov9c",
            {
                "head.sides.p3.2.bias": "model.38.cv4.0.2.bias",
                "auxiliary_head.sides.p3.2.bias": "model.38.cv2.0.2.bias",
            },
        ),
        (
            "gelan-c",
            "yolov9c",
            {"head.sides.p3.2.bias": "model.22.cv2.0.2.bias", "spp.merge.norm.bias": "model.9.cv5.bn.bias"},
        ),
    ],
)
def test_every_upstream_tensor_is_loaded(real_data, tmp_path, monkeypatch, listing, model, name_pairs):
    tensors = save_listed_checkpoint(real_data, listing, tmp_path, monkeypatch)
    target = build_test_detector(*f"model={model}".split(), classes=15 if "obb" in listing else 80)
    loaded = load_weights(target, tmp_path / "upstream.pt")
    assert loaded.skipped == loaded.adapted == []
    assert {name.split(".")[0] for name in loaded.new} == (
        {"auxiliary", "auxiliary_head"} if listing == "gelan-c" else set()
    )
    for name, upstream_name in name_pairs.items():
        assert torch.equal(target.state_dict()[name], tensors[upstream_name].float())
    if listing == "yolov5s":
        assert torch.equal(target.head.anchors[2], 32 * tensors["model.24.anchors"][2].float())


def list_modules(tensor_names, depth):
    return {".".join(name.split(".")[:depth]) for name in tensor_names}


@pytest.mark.parametrize(("listing", "model"), [("yolo11n", "yolo26n"), ("yolo26n", "yolo11n")])
def test_yolo11_and_yolo26_refuse_each_others_weights(real_data, tmp_path, monkeypatch, listing, model):
    save_listed_checkpoint(real_data, listing, tmp_path, monkeypatch)
    with pytest.raises(DataError, match=f"such as model={listing}"):
        load_weights(build_test_detector(f"model={model}"), tmp_path / "upstream.pt")


def test_upstream_weights_of_the_other_task_load_all_but_the_angles(real_data, tmp_path, monkeypatch):
    save_listed_checkpoint(real_data, "yolo11n", tmp_path, monkeypatch)
    loaded = load_weights(build_test_detector("model=yolo11n", "task=obb", classes=80), tmp_path / "upstream.pt")
    assert (list_modules(loaded.new, 2), loaded.skipped) == ({"head.angles"}, [])
    save_listed_checkpoint(real_data, "yolo11n-obb", tmp_path, monkeypatch)
    loaded = load_weights(build_test_detector("model=yolo11n"), tmp_path / "upstream.pt")
    assert (loaded.new, list_modules(loaded.skipped, 2)) == ([], {"head.angles"})


@pytest.mark.parametrize(
    ("listing", "overrides", "module"),
    [
        ("yolo26n", "model=yolo26n spp=sppf", "spp"),
        ("yolo11n", "model=yolo11n block=c2f block.levels=[p4]", "neck.top_down.p4.block"),
        ("yolov5s", "model=yolov8s", "backbone.stages.p3.block"),
    ],
)
def test_upstream_tensors_do_not_load_into_another_block(real_data, tmp_path, monkeypatch, listing, overrides, module):
    save_listed_checkpoint(real_data, listing, tmp_path, monkeypatch)
    loaded = load_weights(build_test_detector(*overrides.split(), classes=80), tmp_path / "upstream.pt")
    assert "backbone.stages.p3.down.conv.weight" in loaded.matched
    assert any(name.startswith(f"{module}.") for name in loaded.new)
    assert not any(name.startswith(f"{module}.") for name in loaded.matched)


@pytest.mark.parametrize("has_module_types", [True, False])
def test_own_tensors_do_not_load_into_another_block(tmp_path, has_module_types):
    stored = save_test_checkpoint(tmp_path, "model=yolov8n").state_dict()
    if not has_module_types:  # as version 0.5.0 wrote it
        content = torch.load(tmp_path / "model.ckpt")
        del content["module_types"]
        torch.save(content, tmp_path / "model.ckpt")
    target = build_test_detector("model=yolo26n")
    loaded = load_weights(target, tmp_path)
    for name in ("spp.enter.conv.weight", "backbone.stages.p5.block.enter.conv.weight"):
        assert stored[name].shape == target.state_dict()[name].shape and name in loaded.new
    assert "backbone.stages.p5.down.conv.weight" in loaded.matched


@pytest.mark.parametrize("levels", [["p2", "p3", "p4"], ["p3", "p4"], ["p4"]])
def test_anchors_are_loaded_by_level(tmp_path, levels):
    stored = dict(zip(("p3", "p4", "p5"), save_test_checkpoint(tmp_path).head.anchors))
    target = build_test_detector(f"head.levels=[{','.join(levels)}]")
    expected = torch.stack([stored.get(level, initial) for level, initial in zip(levels, target.head.anchors)])
    assert load_weights(target, tmp_path).adapted == ["head.anchors"]
    assert torch.equal(target.head.anchors, expected)


def test_oriented_head_gets_loaded_anchors_with_the_long_side_first(tmp_path):
    stored = save_test_checkpoint(tmp_path).head.anchors
    target = build_test_detector("task=obb")
    assert list_modules(load_weights(target, tmp_path).new, 2) == {"head.angles"}
    assert torch.equal(target.head.anchors, torch.stack([stored.amax(2), stored.amin(2)], 2))


@pytest.mark.parametrize("form", ["archive", "legacy", "pickle"])
def test_checkpoint_with_executable_payload_is_refused(tmp_path, form):
    class Payload:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w')",)

    if form == "pickle":
        (tmp_path / "bad.pt").write_bytes(pickle.dumps(Payload()))
    else:
        torch.save({"model": Payload()}, tmp_path / "bad.pt", _use_new_zipfile_serialization=form == "archive")
    with pytest.raises(DataError, match="tries to run" if form == "archive" else "not a PyTorch checkpoint"):
        read_weights(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


def test_unusable_weights_error_names_the_cause(tmp_path):
    save_test_checkpoint(tmp_path)
    with pytest.raises(DataError, match="no layer"):
        load_weights(build_test_detector("model=yolov3_tiny"), tmp_path)
    with pytest.raises(DataError, match="does not exist"):
        load_weights(build_test_detector(), "yolov5n.pt")
    (tmp_path / "model.ckpt").write_bytes((tmp_path / "model.ckpt").read_bytes()[:9999])
    with pytest.raises(DataError, match="truncated"):
        load_weights(build_test_detector(), tmp_path)
