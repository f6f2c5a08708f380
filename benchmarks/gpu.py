"""Check the CUDA path against the CPU, then measure it beside Ultralytics and SAHI on one GPU.

    python benchmarks/gpu.py HIT_UAV PEER_PYTHON OUTPUT_DIRECTORY

The peer's 50-epoch run is kept in OUTPUT_DIRECTORY and made only once. `--device cpu` is a short trial of this script.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from stages import run_stage
from time_to_accuracy import PEER_EPOCHS, format_results, train_nadirlab, train_peer, write_yolo

ACCURACY_IMGSZ = 320


def check_against_cpu(flags):
    tests = Path(__file__).parents[1] / "tests"
    command = [
        sys.executable,
        "-m",
        "pytest",
        tests / "test_cuda.py",
        "-m",
        "cuda",
        "-k",
        "matches_cpu",
        "-q",
        "-n",
        "6",
    ]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "2"})


def build_step_task(flags, **task):
    epochs = {"warmup_epochs": 2, "timed_epochs": 5} if flags.on_gpu else {"warmup_epochs": 1, "timed_epochs": 1}
    common = {"stage": "steps", "data": flags.data_yaml, "device": flags.device, "batch": 16, "threads": flags.threads}
    return common | epochs | task


def measure_throughput(flags):
    """Each side with Ultralytics' default recipe, loader included."""
    for model, target in (("yolov8n", 4), ("yolov8s", 3)):
        overrides = [f"model={model}", "recipe=yolov8"]
        task = build_step_task(flags, imgsz=640 if flags.on_gpu else 64, peer_model=f"{model}.yaml")
        peer_seconds = run_stage(flags.peer_python, "peer_stages.py", task)["seconds"]
        print(f"{model}, mosaics, Ultralytics: {1000 * peer_seconds:.1f} ms a step", flush=True)
        for mode in ["compile=false", *["compile=true"] * flags.compile]:
            seconds = run_stage(sys.executable, "own_stages.py", task | {"overrides": [*overrides, mode]})["seconds"]
            speedup = f"{peer_seconds / seconds:.1f}× (target {target}×)"
            print(f"{model}, mosaics, nadirlab, {mode}: {1000 * seconds:.1f} ms a step; {speedup}", flush=True)


def run_peer(flags):
    epochs = PEER_EPOCHS if flags.on_gpu else 1
    return train_peer(flags.peer_python, flags.data_yaml, flags.device, ACCURACY_IMGSZ, flags.threads, epochs=epochs)


def measure_ten_seeds(flags):
    peer = run_peer(flags)
    print(f"Ultralytics, one seed: {format_results(peer['seconds'], [peer])}", flush=True)
    overrides = [f"imgsz={ACCURACY_IMGSZ}", f"epochs={flags.epochs}", f"device={flags.device}"]
    seconds, records = train_nadirlab(flags.data_yaml, [*overrides, f"seed=range({10 if flags.on_gpu else 2})"])
    scores = [record["metrics"] for record in records]
    reached_count = sum(metrics["map"] >= peer["map"] for metrics in scores)
    print(f"nadirlab, {len(scores)} seeds: {format_results(seconds, scores)}")
    print(f"  {reached_count} reach the peer's mAP50-95, in {seconds / peer['seconds']:.2f} of its time (target 0.5)")


def measure_concurrency(flags):
    task = build_step_task(flags, imgsz=ACCURACY_IMGSZ if flags.on_gpu else 64, overrides=["model=yolov8n"])
    alone, together = (
        1 / run_stage(sys.executable, "own_stages.py", task | {"run_count": count})["seconds"] for count in (1, 8)
    )
    print(f"Steps a second: {alone:.0f} alone, {together:.0f} in eight runs; {together / alone:.1f}× (target 3×)")


def measure_large_scene(flags):
    from scenes import measure_scene

    run_peer(flags)
    weights = flags.output_directory / "peer0/train/weights/last.pt"
    side, device = (20_000, "cuda") if flags.on_gpu else (1280, "cpu")
    result = measure_scene(flags.peer_python, flags.data_yaml, weights, flags.output_directory / "scene", side, device)
    for name in ("sahi", "nadirlab"):
        print(f"{side} px scene, {name}: {result[name]}")
    print(f"  {result['speedup']:.1f}× (target 5×), with {result['object_count']} objects")


SECTIONS = {
    "check": check_against_cpu,
    "throughput": measure_throughput,
    "seeds": measure_ten_seeds,
    "concurrency": measure_concurrency,
    "scene": measure_large_scene,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "peer_python", "output_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--epochs", type=int, default=3, help="of nadirlab's ten seeds")
    parser.add_argument("--threads", type=int, default=8, help="the peer's, for torch")
    parser.add_argument("--compile", action="store_true", help="also time compile=true, which adds minutes")
    flags = parser.parse_args()
    flags.on_gpu, flags.data_yaml = flags.device != "cpu", flags.output_directory.resolve() / "data.yaml"
    os.environ["NADIRLAB_CACHE"] = str(flags.output_directory / ".cache")
    write_yolo(flags.data, flags.output_directory)
    for name in flags.only:
        start = time.perf_counter()
        SECTIONS[name](flags)
        print(f"[{name}: {time.perf_counter() - start:.0f} s]", flush=True)
