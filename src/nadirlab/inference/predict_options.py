"""The options of `predict`, and their validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from nadirlab.errors import ConfigError
from nadirlab.structures import MAX_STRIDE

MIN_WINDOW_SIDE = 64
MAX_WINDOW_SIDE = 8192
PRECISIONS = ("auto", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class PredictOptions:
    """docs/predict.md describes each."""

    confidence: float | None = None
    bands: Sequence[int] | None = None
    nodata: float | None = None
    resolution: float | None = None
    trained_at: float | None = None
    window: int | None = None
    precision: str = "auto"

    def __post_init__(self) -> None:
        if self.bands is not None and not all(isinstance(band, Integral) for band in self.bands):
            raise ConfigError(f"bands={self.bands!r}: expected a list of band numbers, such as [4, 3, 2]")
        if not isinstance(self.nodata, Real | None):
            raise ConfigError(f"nodata={self.nodata!r}: expected a number")
        if self.confidence is not None and not 0 <= self.confidence <= 1:
            raise ConfigError(f"confidence={self.confidence}: expected a number from 0 to 1")
        for name, value in (("resolution", self.resolution), ("trained_at", self.trained_at)):
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name}={value}: expected a positive number of meters per pixel")
        if self.window is not None and self.window not in range(MIN_WINDOW_SIDE, MAX_WINDOW_SIDE + 1, MAX_STRIDE):
            raise ConfigError(
                f"window={self.window}: expected a multiple of {MAX_STRIDE} from {MIN_WINDOW_SIDE} to {MAX_WINDOW_SIDE}"
            )
        if self.precision not in PRECISIONS:
            raise ConfigError(f"precision={self.precision!r}: expected one of {', '.join(PRECISIONS)}")
