"""Train Ultralytics' YOLOv8n from scratch with its defaults, and write its detections and its time.

Runs in the peers' environment. Arguments: DATA_YAML OUTPUT_DIRECTORY DEVICE TASK IMGSZ EPOCHS THREAD_COUNT SEED.
"""

import json
import os
import sys
import time
from pathlib import Path

data_yaml, output_directory = (Path(argument).resolve() for argument in sys.argv[1:3])
device, task = sys.argv[3:5]
imgsz, epochs, thread_count, seed = map(int, sys.argv[5:])
start = time.perf_counter()
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(output_directory)}

import torch  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.engine import trainer  # noqa: E402

settings.update(sync=False, wandb=False, tensorboard=False)
trainer.check_amp = lambda *args, **kwargs: True  # the check downloads a model
trainer.BaseTrainer.read_results_csv = lambda self: {}  # only adds curves to checkpoints, and requires polars
common_options = {"data": data_yaml, "imgsz": imgsz, "device": device, "plots": False, "project": output_directory}
model = YOLO("yolov8n-obb.yaml" if task == "obb" else "yolov8n.yaml")
model.add_callback("on_train_start", lambda _: torch.set_num_threads(thread_count))
model.train(
    **common_options,
    epochs=epochs,
    batch=16,
    seed=seed,
    amp=device != "cpu",  # float16 on a CPU is 11 times slower than float32
    deterministic=False,
    cache="ram",
    val=False,
    pretrained=False,
    exist_ok=True,
)
result = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time()}

# Its validator, unlike its predictor, keeps every class of a box, as nadirlab does. `conf` is nadirlab's
# too; the default for oriented boxes is 0.01.
YOLO(model.trainer.last).val(**common_options, conf=0.001, save_txt=True, save_conf=True, name="val", exist_ok=True)
(output_directory / "peer.json").write_text(json.dumps(result))
