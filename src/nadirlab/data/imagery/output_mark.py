"""An EXIF tag in the previews and sheets that nadirlab draws, so that they are never read as data, even if moved."""

from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

OUTPUT_MARK = "nadirlab preview"
HEADER_BYTES = 1024


def build_output_exif() -> Image.Exif:
    tags = Image.Exif()
    tags[ExifTags.Base.Software] = OUTPUT_MARK
    return tags


def has_output_mark(path: Path) -> bool:
    return OUTPUT_MARK.encode() in read_file_header(path)


def read_file_header(path: Path) -> bytes:
    """Empty for an unreadable file. An unreadable image is reported when it is decoded."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(HEADER_BYTES)
    return b""
