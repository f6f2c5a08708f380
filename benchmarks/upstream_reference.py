"""Writes a checkpoint with an upstream package, and its outputs and losses on given batches.

Runs in an environment that has those packages; upstream_parity.py calls it.
"""

import argparse
import copy
import os
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "1"
os.environ["YOLOv5_AUTOINSTALL"] = "false"  # noqa: SIM112

import torch

CLASS_COUNT = 15
STEP_COUNT = 10


def build_label_table(batch):
    """(image, class, x, y, width, height) in fractions of the image; for oriented boxes, the angle."""
    height, width = batch["images"].shape[2:]
    boxes = batch["boxes"].clone()
    if boxes.shape[1] == 4:
        boxes = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
    boxes[:, :4] /= torch.tensor([width, height] * 2)
    return torch.cat([batch["image_indices"][:, None], batch["labels"][:, None], boxes], 1)


def build_ultralytics(name, batch_count):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel, OBBModel

    model = (OBBModel if name.endswith("-obb") else DetectionModel)(f"{name}.yaml", nc=CLASS_COUNT, verbose=False)
    model.args = get_cfg(overrides={"epochs": batch_count})

    def compute_loss(batch):
        table = build_label_table(batch)
        inputs = {"img": batch["images"], "batch_idx": table[:, 0], "cls": table[:, 1:2], "bboxes": table[:, 2:]}
        terms = model.loss(inputs)[0] / len(batch["images"])
        if hasattr(model.criterion, "update"):  # YOLO26: each batch has the head weights of another epoch
            model.criterion.update()
        term_names = ("box", "class", "l1" if name.startswith("yolo26") else "dfl", "angle")
        return terms.sum(), dict(zip(term_names, terms.tolist()))

    def decode_outputs(images):
        out, raw = model(images)
        head_outputs = [out]
        if "one2one" in raw:
            head_outputs.append(model.model[-1]._inference(raw["one2one"]))
        class_columns = slice(4, 4 + CLASS_COUNT)
        return [
            (torch.cat([out[:, :4], out[:, class_columns.stop :]], 1).mT, out[:, class_columns].mT)
            for out in head_outputs
        ]

    return model, compute_loss, decode_outputs


def build_yolov5s():
    import yaml
    import yolov5
    from yolov5.models.yolo import DetectionModel
    from yolov5.utils.loss import ComputeLoss

    package_directory = Path(yolov5.__file__).parent
    model = DetectionModel(str(package_directory / "models/yolov5s.yaml"), nc=CLASS_COUNT)
    model.hyp = yaml.safe_load((package_directory / "data/hyps/hyp.scratch-low.yaml").read_text())
    model.hyp["cls"] *= CLASS_COUNT / 80
    criterion, objectness = ComputeLoss(model), model.hyp["obj"]
    criterion.sort_obj_iou = True  # of two boxes on one slot, the better overlap stays

    def compute_loss(batch):
        model.hyp["obj"] = objectness * batch["images"][0, 0].numel() / 640**2
        total, terms = criterion(model(batch["images"]), build_label_table(batch))
        return total / len(batch["images"]), dict(zip(("box", "objectness", "class"), terms.tolist()))

    def decode_outputs(images):
        out, levels = model(images)
        # From anchor-major order within each level to cell-major.
        parts = out.split([level[0, ..., 0].numel() for level in levels], 1)
        out = torch.cat([part.unflatten(1, (3, -1)).transpose(1, 2).flatten(1, 2) for part in parts], 1)
        return [(out[..., :4], out[..., 4:5] * out[..., 5:])]

    return model, compute_loss, decode_outputs


@torch.no_grad()
def randomize_constants(model):
    """Initial norms and biases would hide a wrong mapping, and scores near zero a wrong result."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.5
            module.weight.uniform_(0.5, 1.5)
            module.bias.normal_(0, 0.3)
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            module.bias.clamp_(min=-3).add_(0.2 * torch.randn_like(module.bias))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds batches.pt, and receives the results")
    parser.add_argument("name", help="upstream's name of the model")
    arguments = parser.parse_args()
    directory, name = arguments.directory, arguments.name
    batches = torch.load(directory / "batches.pt")
    torch.manual_seed(0)
    model, compute_loss, decode_outputs = (
        build_yolov5s() if name == "yolov5s" else build_ultralytics(name, len(batches))
    )
    randomize_constants(model)
    # A few steps set the norms' statistics, so that no activation vanishes, and make YOLO26's two heads differ.
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-3)
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_loss(batches[step % len(batches)])[0].backward()
        optimizer.step()
    optimizer.zero_grad()
    model.half().float()  # as the file will hold it
    model.criterion = None
    stored = copy.deepcopy(model).half()
    torch.save({"epoch": -1, "model": stored, "ema": None, "optimizer": None}, directory / "checkpoint.pt")
    with torch.no_grad():
        # In float64, since a barely trained network amplifies float32's rounding errors to about 1e-4.
        model.eval().double()
        outputs = [decode_outputs(batch["images"].double()) for batch in batches]
        model.train().float()
        losses = [compute_loss(batch)[1] for batch in batches]
    torch.save({"outputs": outputs, "losses": losses}, directory / "reference.pt")


if __name__ == "__main__":
    main()
