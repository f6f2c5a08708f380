"""Times one stage of Ultralytics and prints JSON. Runs in the peers' own environment; stages.py calls it."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from statistics import median

task = json.loads(sys.argv[1])
data = Path(task["data"])
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(data.parent), "YOLO_VERBOSE": "false"}

import torch  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.cfg import get_cfg  # noqa: E402
from ultralytics.data import build_yolo_dataset  # noqa: E402
from ultralytics.data.utils import check_det_dataset  # noqa: E402

settings.update(sync=False, wandb=False, tensorboard=False)
COMMON_OPTIONS = {
    "data": data,
    "imgsz": task["imgsz"],
    "batch": task["batch"],
    "plots": False,
    "project": data.parent / "peer",
}
COMMON_OPTIONS["device"] = "cpu" if task["device"] == "cpu" else 0


class MeasurementComplete(Exception):
    pass


def time_steps():
    """Seconds for each step over whole epochs, so the loader is included."""
    model, epoch_ends = YOLO(task["peer_model"]), []

    def record_epoch_end(trainer):
        if task["device"] != "cpu":
            torch.cuda.synchronize()
        epoch_ends.append(time.perf_counter())
        if len(epoch_ends) == task["warmup_epochs"] + task["timed_epochs"]:
            raise MeasurementComplete

    model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(task["threads"]))
    model.add_callback("on_train_epoch_end", record_epoch_end)
    sys.modules["ultralytics.engine.trainer"].check_amp = lambda *args, **kwargs: True  # the check downloads a model
    options = {"cache": "ram", "val": False, "save": False, "pretrained": False, "deterministic": False}
    try:
        model.train(**COMMON_OPTIONS, **options, **task.get("peer_options", {}), epochs=50, amp=task["device"] != "cpu")
    except MeasurementComplete:
        seconds = epoch_ends[-1] - epoch_ends[task["warmup_epochs"] - 1]
        return seconds / task["timed_epochs"] / len(model.trainer.train_loader)


def time_loader():
    dataset_description = check_det_dataset(data)
    options = get_cfg(overrides={"imgsz": task["imgsz"], "cache": "ram"})
    images = build_yolo_dataset(options, dataset_description["train"], task["batch"], dataset_description)
    times = []
    for step in range(task["steps"]):
        start = time.process_time()
        images.collate_fn([images[(step * task["batch"] + n) % len(images)] for n in range(task["batch"])])
        times.append(time.process_time() - start)
    return median(times)


def time_validation():
    model, times = YOLO(task["weights"]), []
    model.add_callback(
        "on_val_start", lambda _: (torch.set_num_threads(task["threads"]), times.append(time.perf_counter()))
    )
    for _ in range(2):
        scores = model.val(**COMMON_OPTIONS, max_det=1000, iou=0.6, cache="ram")
        times[-1] = time.perf_counter() - times[-1]
    task["map50"] = scores.box.map50
    return min(times)


seconds = {"steps": time_steps, "loader": time_loader, "validation": time_validation}[task["stage"]]()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print("\n" + json.dumps({"seconds": seconds, "peak_gb": peak, "map50": task.get("map50")}))
