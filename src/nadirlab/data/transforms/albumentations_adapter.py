"""The only module that imports albumentations."""

import warnings

import numpy as np

from nadirlab.config.schema import ConstructorConfig
from nadirlab.errors import ConfigError


class Albumentations:
    """Applies transforms given as name → arguments, to pixels and boxes alike.

    The caller draws which transforms are active, each with its entry of `probabilities`. A seeded `Compose` gives all
    its transforms the same random numbers, so that they would be active together.
    """

    def __init__(self, transforms: ConstructorConfig, is_oriented: bool) -> None:
        import albumentations  # takes two seconds, which recipes without it should not pay

        probabilities, self.pipelines = [], []
        for name, arguments in transforms.items():
            if not hasattr(albumentations, name):
                raise ConfigError(f"recipe.albumentations.{name}: albumentations 2.0.8 has no such transform")
            try:
                with warnings.catch_warnings():
                    # An outdated argument only warns, and the transform then runs with its strong defaults.
                    warnings.simplefilter("error", UserWarning)
                    transform = getattr(albumentations, name)(**(arguments or {}))
            except (TypeError, ValueError, UserWarning) as error:
                raise ConfigError(f"recipe.albumentations.{name}: {error}") from error
            probabilities.append(transform.p)
            transform.p = 1
            box_options = None
            if not isinstance(transform, albumentations.ImageOnlyTransform):
                if is_oriented:
                    raise ConfigError(
                        f"recipe.albumentations.{name} transforms boxes, and albumentations 2.0.8 has no oriented "
                        "ones. With task=obb, use its pixel-level transforms, and recipe.rotation, flip_x, flip_y, "
                        "transpose or scale"
                    )
                box_options = albumentations.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
            self.pipelines.append(albumentations.Compose([transform], box_options, strict=True))
        self.probabilities = np.array(probabilities)

    def apply_transforms(
        self, pixels: np.ndarray, boxes: np.ndarray, labels: np.ndarray, is_active: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Transform `pixels` (H, W, bands) in place. Returns the boxes and labels that remain."""
        for index in np.flatnonzero(is_active):
            pipeline = self.pipelines[index]
            objects = {"bboxes": boxes, "labels": labels} if "bboxes" in pipeline.processors else {}
            # Many transforms take exactly three bands, so the bands go in threes, with the same draws.
            for first in range(0, pixels.shape[2], 3):
                pipeline.set_random_seed(int(seed + index))
                image = pixels.take(range(first, first + 3), 2, mode="clip")
                result = pipeline(image=image, **objects)
                if result["image"].shape != image.shape or result["image"].dtype != np.uint8:
                    raise ConfigError(
                        "recipe.albumentations must keep each image's size and type; remove the transform that does not"
                    )
                pixels[..., first : first + 3] = result["image"][..., : pixels.shape[2] - first]
            if objects:
                boxes = np.asarray(result["bboxes"], np.float32).reshape(-1, 4)
                labels = np.asarray(result["labels"], np.int64)
        return boxes, labels
