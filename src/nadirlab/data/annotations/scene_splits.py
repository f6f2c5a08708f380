"""Groups images by scene, to create a validation split without leakage and to detect leakage between splits."""

import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations

from nadirlab.data.dataset import Repairs, Sample

VAL_FRACTION = 0.2
SAME_IMAGE = "evaluation images identical to a training image (never counted in a metric)"
SAME_SCENE = "evaluation images named as a tile or copy of a training scene"
DUPLICATE = "duplicate images within a split"

_ROBOFLOW_COPY_SUFFIX = re.compile(r"(_(png|jpe?g|tiff?|bmp))*\.rf\.\w+$")
_TILE_PATTERNS = (
    re.compile(r"(.+?)__[\d.]+__\d+___\d+"),  # the DOTA devkit, MMRotate and Ultralytics
    re.compile(r"(.+?)[_-](?:tile|patch|crop|chip)[_-]?\d+(?:[_-]\d+)*"),
    re.compile(r"(.+?)[_-]x\d+[_-]y\d+"),
)
_SAHI_TILE_PATTERN = re.compile(r"(.+)" + r"_(0|[1-9]\d*)" * 4)  # left, top, right, bottom


def get_scene_name(sample: Sample) -> str:
    return parse_scene_name(sample.path.stem, (sample.metadata.width, sample.metadata.height))


def parse_scene_name(stem: str, size: tuple[int, int]) -> str:
    """`stem` in lower case, without the suffix of a tiling or augmentation tool. `size` is (width, height)."""
    stem = _ROBOFLOW_COPY_SUFFIX.sub("", stem.lower())
    if match := _SAHI_TILE_PATTERN.fullmatch(stem):
        left, top, right, bottom = map(int, match.groups()[1:])
        if (right - left, bottom - top) == size:
            return match[1]
    return next((match[1] for pattern in _TILE_PATTERNS if (match := pattern.fullmatch(stem))), stem)


def split_by_scene(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Returns (train, val). Val gets VAL_FRACTION of the scenes with and without objects, independent of the seed."""
    scenes = _assign_scenes(samples)
    labeled_scenes = {scene for scene, sample in zip(scenes, samples) if (sample.ignore == 0).any()}
    val_scenes = set()
    for group in (labeled_scenes, set(scenes) - labeled_scenes):
        min_count = 1 if group is labeled_scenes and len(group) > 1 else 0
        count = max(round(VAL_FRACTION * len(group)), min_count)
        val_scenes.update(sorted(group, key=lambda scene: hashlib.sha256(ascii(scene).encode()).digest())[:count])
    train = [sample for sample, scene in zip(samples, scenes) if scene not in val_scenes]
    val = [sample for sample, scene in zip(samples, scenes) if scene in val_scenes]
    return train, val


def _assign_scenes(samples: Sequence[Sample]) -> list[str]:
    """The scene of each sample. Scenes that contain identical files are merged, by union-find."""
    scenes = list(map(get_scene_name, samples))
    scene_by_digest: dict[str, str] = {}
    parents: dict[str, str] = {}

    def find_root(scene: str) -> str:
        while scene in parents:
            scene = parents[scene]
        return scene

    for sample, scene in zip(samples, scenes):
        first_scene = scene_by_digest.setdefault(sample.metadata.digest, scene)
        parent, child = sorted((find_root(scene), find_root(first_scene)))
        if parent != child:
            parents[child] = parent
    return list(map(find_root, scenes))


def remove_overlap(
    splits: dict[str, list[Sample]], get_key: Callable[[Sample], Hashable]
) -> tuple[dict[str, list[Sample]], Repairs]:
    """Makes `splits`, in the order train, val, test, disjoint under `get_key`. Returns them and what was removed.

    A shared image stays in the earlier split. An evaluation split that is a proper subset of train, as val is of
    `trainval`, keeps its images instead. A split that becomes empty is dropped.
    """
    splits = dict(splits)
    removed: Repairs = {}
    for earlier, later in combinations(splits, 2):
        keys = {name: set(map(get_key, splits[name])) for name in (earlier, later)}
        if keys[earlier].isdisjoint(keys[later]):
            continue
        kept, reduced = (later, earlier) if earlier == "train" and keys[later] < keys[earlier] else (earlier, later)
        paths = [str(sample.path) for sample in splits[reduced] if get_key(sample) in keys[kept]]
        removed[f"images excluded from {reduced} because they are also in {kept}"] = paths
        splits[reduced] = [sample for sample in splits[reduced] if get_key(sample) not in keys[kept]]
    return {name: samples for name, samples in splits.items() if samples}, removed


def find_leaks(splits: dict[str, list[Sample]]) -> Repairs:
    """Problem → "image and its counterpart" for each occurrence."""
    leaks: Repairs = {}
    train = splits.get("train", [])
    train_by_digest = {sample.metadata.digest: sample for sample in train}
    train_by_scene = {get_scene_name(sample): sample for sample in train}
    for split, samples in splits.items():
        first_by_digest: dict[str, Sample] = {}
        for sample in samples:
            digest = sample.metadata.digest
            first_copy = first_by_digest.setdefault(digest, sample)
            if split != "train" and digest in train_by_digest:
                problem, counterpart = SAME_IMAGE, train_by_digest[digest]
            elif split != "train" and (scene_sample := _find_same_scene(sample, train_by_scene)):
                problem, counterpart = SAME_SCENE, scene_sample
            elif first_copy is not sample:
                problem, counterpart = DUPLICATE, first_copy
            else:
                continue
            leaks.setdefault(problem, []).append(f"{sample.path} and {counterpart.path}")
    return leaks


def _find_same_scene(sample: Sample, samples_by_scene: dict[str, Sample]) -> Sample | None:
    scene = get_scene_name(sample)
    other = samples_by_scene.get(scene)
    # Splits often number their images from 1 each, so equal names without a tile suffix are no evidence.
    if other and sample.path.stem.lower() == other.path.stem.lower() == scene:
        return None
    return other
