"""Times SAHI with Ultralytics on one scene, and writes its detections on another. scenes.py calls it.

Runs in the peers' environment. SAHI gets its fastest ordinary settings: no extra prediction on the whole image and,
on a GPU, batches of slices in float16, merged by torchvision's NMS on the device.
"""

import argparse
import json
import os
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
for name in ("weights", "evaluated_scene", "timed_scene", "output_path"):
    parser.add_argument(name)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--confidences", type=float, nargs=2, default=(0.01, 0.3), help="for scoring and for timing")
flags = parser.parse_args()
output_path, on_gpu = Path(flags.output_path), flags.device == "cuda"
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_CONFIG_DIR": str(output_path.parent), "YOLO_VERBOSE": "false"}
os.environ |= {"YOLO_AUTOINSTALL": "false", "OPENCV_LOG_LEVEL": "ERROR"}

import torch  # noqa: E402
from sahi import AutoDetectionModel  # noqa: E402
from sahi.predict import get_sliced_prediction  # noqa: E402
from ultralytics import settings  # noqa: E402

SLICE_SIDE, GPU_BATCH_SIZE = 640, 32
settings.update(sync=False, wandb=False)
model = AutoDetectionModel.from_pretrained(
    "ultralytics", model_path=flags.weights, device="cuda:0" if on_gpu else "cpu", image_size=SLICE_SIDE
)
if on_gpu:
    model.model.overrides["quantize"] = 16  # SAHI has no argument for half precision


def predict_scene(path, confidence):
    return get_sliced_prediction(
        path,
        model,
        slice_height=SLICE_SIDE,
        slice_width=SLICE_SIDE,
        perform_standard_pred=False,
        postprocess_type="NMS",
        postprocess_match_metric="IOU",
        batch_size=GPU_BATCH_SIZE if on_gpu else 1,
        confidence_threshold=confidence,
        verbose=0,
    )


evaluation_confidence, timing_confidence = flags.confidences
predictions = predict_scene(flags.evaluated_scene, evaluation_confidence).object_prediction_list  # also the warm-up
torch.set_num_threads(flags.threads)  # Ultralytics sets its own count during the first call
start, cpu_start = time.perf_counter(), time.process_time()
timed = predict_scene(flags.timed_scene, timing_confidence)
result = {
    "seconds": time.perf_counter() - start,
    "cpu_seconds": time.process_time() - cpu_start,
    "stage_seconds": timed.durations_in_seconds,
    "precision": "float16" if model.model.predictor.model.fp16 else "float32",
    "detection_count": len(timed.object_prediction_list),
    "detections": [
        [*prediction.bbox.to_xyxy(), prediction.category.id, prediction.score.value] for prediction in predictions
    ],
}
output_path.write_text(json.dumps(result, default=float))
