"""The digest, size and bands of image files, read from their headers and cached until the files change."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from nadirlab.code_versions import compute_code_digest
from nadirlab.data.dataset import ImageMetadata
from nadirlab.data.imagery.orientation import TRANSPOSED_ORIENTATIONS, read_tiff_orientation
from nadirlab.errors import DataError
from nadirlab.file_io import get_cache_directory, write_text
from nadirlab.serialization import compute_digest

RASTER_SUFFIXES = (".jp2", ".tif", ".tiff")
IMAGE_SUFFIXES = (".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
MAX_OPENCV_PIXELS = 2**30
MAX_RASTER_PIXELS = 2**34
MAX_SIDE = 2**18
# File timestamps are coarse, so a newer file could change again without a change of its timestamp.
MIN_CACHED_AGE_NS = 2 * 10**9

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG2000_SIGNATURES = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
PNG_SIGNATURE = b"\x89PNG"
PNG_BIT_DEPTH_OFFSET = 24
# `Image.open` rejects large scenes by a process-wide limit. These classes parse only the header, and have no limit.
HEADER_PARSERS: dict[bytes, Callable[[BinaryIO], Image.Image]] = {
    PNG_SIGNATURE: PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}
SIDECAR_SUFFIXES = (".aux.xml", ".msk")  # GDAL reads no-data values, palettes and masks from them


@dataclass(frozen=True, slots=True, kw_only=True)
class RasterMetadata(ImageMetadata):
    """`bands` excludes an alpha band, and is 3 for a gray or palette image. `masked` disregards the alpha band."""

    stored_band_count: int  # of all pages, including the alpha band
    has_alpha: bool  # the last band is tagged as alpha
    decoding_digest: str  # of the no-data value and the palette, which a sidecar can change


def read_dataset_metadata(paths: Sequence[Path], root: Path) -> list[ImageMetadata]:
    """The metadata of each image, with its digest. Each dataset `root` has one cache file."""
    code_digest = compute_code_digest(f"{__name__}.read_hashed_metadata")
    cache_path = get_cache_directory("headers") / f"{compute_digest(str(root.resolve()), code_digest)}.json"
    entries = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
    start_time = time.time_ns()
    versions = [_get_file_version(path) for path in paths]
    uncached_paths = {version: path for version, path in zip(versions, paths) if version[0] not in entries}
    with ThreadPoolExecutor() as pool:
        new_entries = dict(zip(uncached_paths, map(asdict, pool.map(read_hashed_metadata, uncached_paths.values()))))

    stable_entries = {
        key: entry for (key, change_time), entry in new_entries.items() if start_time - change_time > MIN_CACHED_AGE_NS
    }
    if stable_entries:
        write_text(cache_path, json.dumps(entries | stable_entries))
    entries |= {key: entry for (key, _), entry in new_entries.items()}
    ordered_entries = (entries[key] for key, _ in versions)
    return [RasterMetadata(**entry) if "has_alpha" in entry else ImageMetadata(**entry) for entry in ordered_entries]


def read_hashed_metadata(path: Path) -> ImageMetadata:
    metadata = read_metadata(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    for sidecar in _find_sidecars(path):
        # An .aux.xml file is left out, since GIS programs rewrite it with statistics whenever they display the image.
        if sidecar.suffix == ".msk":
            digest.update(sidecar.read_bytes())
    return replace(metadata, digest=digest.hexdigest()[:32])


def read_metadata(path: Path) -> ImageMetadata:
    """The digest is left empty. No pixels are decoded, so the band count does not depend on their values."""
    try:
        with path.open("rb") as file:
            header = file.read(PNG_BIT_DEPTH_OFFSET + 1)
        is_16_bit_png = header.startswith(PNG_SIGNATURE) and header[PNG_BIT_DEPTH_OFFSET:] == b"\x10"
        if is_16_bit_png or header.startswith(TIFF_SIGNATURES + JPEG2000_SIGNATURES):
            metadata = _read_raster_metadata(path, header.startswith(TIFF_SIGNATURES))
        else:
            metadata = _read_pillow_metadata(path, header)
    except (Image.UnidentifiedImageError, SyntaxError):
        raise DataError(f"{path} is not an image, or is damaged; replace or remove it") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read: {error}") from error

    max_pixels = MAX_RASTER_PIXELS if metadata.raster else MAX_OPENCV_PIXELS
    if metadata.width * metadata.height > max_pixels or metadata.long_side > MAX_SIDE:
        raise DataError(
            f"{path} declares a size of {metadata.width:,} × {metadata.height:,} px; "
            f"the limits are {max_pixels:,} pixels in total and {MAX_SIDE:,} per side"
        )
    return metadata


def _find_sidecars(path: Path) -> list[Path]:
    if path.suffix.lower() not in RASTER_SUFFIXES:
        return []
    return [sidecar for suffix in SIDECAR_SUFFIXES if (sidecar := Path(f"{path}{suffix}")).exists()]


def _get_file_version(path: Path) -> tuple[str, int]:
    """A key that changes with the file or its sidecars, and the time of the last change in nanoseconds."""
    key, change_time = path.name, 0
    for stat in map(Path.stat, [path, *_find_sidecars(path)]):
        # A copy can preserve mtime, but not ctime. On Windows, ctime is the creation time.
        key += f" {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        change_time = max(change_time, stat.st_mtime_ns, stat.st_ctime_ns)
    return key, change_time


def _read_pillow_metadata(path: Path, header: bytes) -> ImageMetadata:
    parse_header = next((parser for prefix, parser in HEADER_PARSERS.items() if header.startswith(prefix)), Image.open)
    with path.open("rb") as file, parse_header(file) as image:
        # Without the condition, Pillow decodes a whole PNG to search for EXIF data after its pixels.
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
        width, height = image.size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else image.size
    return ImageMetadata("", width, height, orientation=orientation)


def _read_raster_metadata(path: Path, is_tiff: bool) -> ImageMetadata:
    from nadirlab.data.imagery.rasters import open_raster

    with open_raster(path) as raster:
        orientation = read_tiff_orientation(path) if is_tiff else 1
        # A geotransform refers to the stored pixels, so GIS programs ignore the tag.
        if orientation != 1 and raster.get_crs_and_transform():
            orientation = 1
        width, height = raster.dataset.shape if orientation in TRANSPOSED_ORIENTATIONS else raster.dataset.shape[::-1]
        palette = None if raster.palette is None else raster.palette.tolist()
        return RasterMetadata(
            digest="",
            width=width,
            height=height,
            bands=raster.band_count,
            dtype=raster.dtype,
            raster=True,
            masked=raster.has_nodata,
            orientation=orientation,
            stored_band_count=raster.stored_band_count,
            has_alpha=raster.has_alpha,
            decoding_digest=compute_digest(raster.dataset.nodata, palette),
        )
