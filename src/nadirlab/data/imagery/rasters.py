"""The only module that imports rasterio. It reads every TIFF and JPEG 2000 file, and 16-bit PNG files."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np
import rasterio
import rasterio.warp
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from nadirlab.errors import DataError

warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning, module=r"nadirlab\.")

# GDAL selects the driver by content, and some other drivers follow references to other files and hosts.
DRIVERS = ["GTiff", "PNG", "JP2OpenJPEG", "JPEG", "BMP", "WEBP"]
# By default, GDAL's block cache grows to 5% of the machine's memory.
MIN_CACHE_BYTES = 2**25
MAX_CACHE_BYTES = 2**28
CACHED_STRIP_ROWS = 4096


class Raster:
    """An open file, with the bands of all its pages. It is not thread-safe."""

    def __init__(self, pages: Sequence[DatasetReader]) -> None:
        self.pages = pages
        self.dataset = dataset = pages[0]
        self.stored_band_count = dataset.count * len(pages)
        self.has_alpha = len(pages) == 1 and dataset.count > 1 and dataset.colorinterp[-1] == ColorInterp.alpha
        mask_flags = dataset.mask_flag_enums[0]
        self.has_mask = MaskFlags.per_dataset in mask_flags and MaskFlags.alpha not in mask_flags

        # Like a gray or palette PNG, a single 8-bit band is presented as RGB.
        self.band_count = self.stored_band_count - self.has_alpha
        self.dtype = dataset.dtypes[0]
        self.palette = _read_palette(dataset) if self.band_count == 1 else None
        self.expands_to_rgb = self.palette is not None or (self.band_count == 1 and self.dtype == "uint8")
        if self.expands_to_rgb:
            self.band_count = 3
            self.dtype = "uint8"

    @property
    def has_nodata(self) -> bool:
        """Whether a pixel can be invalid for another reason than the alpha band."""
        return self.has_mask or self.dataset.nodata is not None or "float" in self.dtype

    @property
    def is_tiled(self) -> bool:
        return _is_tiled(self.dataset)

    def get_crs_and_transform(self) -> tuple[str, tuple[float, ...]] | None:
        """The CRS as WKT and the affine coefficients. None if either is missing, or if the CRS is a local grid."""
        crs, transform = self.dataset.crs, self.dataset.transform
        if not crs or not (crs.is_projected or crs.is_geographic) or transform.is_identity or transform.is_degenerate:
            return None
        return crs.to_wkt(), tuple(transform)[:6]

    def read_window(
        self, window: Sequence[int], size: Sequence[int], bands: Sequence[int], as_stored: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """`window` (xyxy) subsampled to `size`: values (H, W, bands), and a mask of valid pixels, (H, W) or (1, 1).

        With `as_stored`, the alpha band is data, and a gray or palette band is not expanded to RGB.
        """
        left, top, right, bottom = window
        region = {"window": ((top, bottom), (left, right)), "out_shape": (size[1], size[0])}
        expands = self.expands_to_rgb and not as_stored
        if expands or len(self.pages) == 1:
            planes = self.dataset.read([1] if expands else list(bands), **region)
        else:
            locations = [divmod(band - 1, self.dataset.count) for band in bands]
            planes = np.stack([self.pages[page].read(index + 1, **region) for page, index in locations])

        valid = _find_valid_pixels(planes, self.dataset.nodata)
        if self.has_alpha and not as_stored:
            valid = valid & (self.dataset.read(self.dataset.count, **region) > 0)
        if self.has_mask:
            valid = valid & (self.dataset.read_masks(1, **region) > 0)

        if expands and self.palette is not None:
            return self.palette[:, np.subtract(bands, 1)].take(planes[0], 0, mode="clip"), valid
        if planes.dtype == np.uint8:
            # OpenCV interleaves several times as fast as a strided copy.
            return np.atleast_3d(cv2.merge([planes[0]] * len(bands) if expands else list(planes))), valid
        return np.moveaxis(planes, 0, -1), valid


@contextmanager
def open_raster(path: Path) -> Iterator[Raster]:
    try:
        with ExitStack() as stack:
            # Only the outermost Env restores the caller's cache limit. Listing a large directory for each file is slow.
            stack.enter_context(rasterio.Env(GDAL_CACHEMAX=MIN_CACHE_BYTES, GDAL_DISABLE_READDIR_ON_OPEN="TRUE"))
            dataset = stack.enter_context(DatasetReader(str(path.absolute()), driver=DRIVERS))
            if "complex" in dataset.dtypes[0]:
                raise DataError(f"{path} has complex values; save their amplitude instead")
            # The subdatasets are the pages. One of another size or type is a thumbnail or a pyramid level.
            other_pages = [stack.enter_context(DatasetReader(name, driver=DRIVERS)) for name in dataset.subdatasets[1:]]
            pages = [dataset]
            pages += [page for page in other_pages if (page.shape, page.dtypes) == (dataset.shape, dataset.dtypes)]
            stack.enter_context(rasterio.Env(GDAL_CACHEMAX=_choose_cache_bytes(dataset, len(pages))))
            yield Raster(pages)
    except rasterio.errors.RasterioError as error:
        raise DataError(f"{path} is not an image, or is damaged ({error.__cause__ or error})") from error


def reproject_points(points: np.ndarray, source_crs: str, target_crs: str) -> np.ndarray:
    """`points` is (N, 2), with the easting or longitude first. Raises ValueError outside the domain of a CRS."""
    try:
        with rasterio.Env():
            return np.array(rasterio.warp.transform(source_crs, target_crs, *points.T)).T.reshape(points.shape)
    except rasterio._err.CPLE_BaseError as error:
        raise ValueError(str(error)) from error


def _is_tiled(dataset: DatasetReader) -> bool:
    """False if the blocks are strips of the full width."""
    return bool(dataset.block_shapes[0][1] < dataset.width)


def _choose_cache_bytes(dataset: DatasetReader, page_count: int) -> int:
    """All windows in a row share their strips, but only adjacent windows share a tile."""
    if _is_tiled(dataset):
        return MIN_CACHE_BYTES
    row_bytes = dataset.width * dataset.count * page_count * np.dtype(dataset.dtypes[0]).itemsize
    return int(np.clip(CACHED_STRIP_ROWS * row_bytes, MIN_CACHE_BYTES, MAX_CACHE_BYTES))


def _read_palette(dataset: DatasetReader) -> np.ndarray | None:
    """The uint8 RGB color (N, 3) of each value of the first band, or None if the values are intensities."""
    is_8_bit = dataset.dtypes[0] == "uint8"
    # GDAL describes a min-is-white band by a palette, which would discard the low byte of 16-bit values.
    is_inverted = dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
    uses_palette = is_8_bit if is_inverted else dataset.colorinterp[0] == ColorInterp.palette
    if uses_palette:
        return np.array([color[:3] for _, color in sorted(dataset.colormap(1).items())], np.uint8)
    bit_count = int(dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8))
    if is_8_bit and bit_count < 8:
        return np.linspace([0] * 3, [255] * 3, 2**bit_count).round().astype(np.uint8)
    return None


def _find_valid_pixels(planes: np.ndarray, nodata: float | None) -> np.ndarray:
    if planes.dtype.kind != "f" and nodata is None:
        return np.ones((1, 1), bool)
    is_data = np.isfinite(planes)
    if nodata is not None:
        is_data &= planes != nodata
    return is_data.any(0)
