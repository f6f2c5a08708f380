"""Draws text in any script on an image. Matplotlib does the shaping and the font fallback, which OpenCV lacks."""

from functools import lru_cache
from pathlib import Path

import noto_cjk_sans_jp_regular
import numpy as np

Color = tuple[int, int, int]

_POINTS_PER_INCH = 72  # at this resolution, a point is a pixel
_SUBPIXELS = 64  # FreeType's unit


def draw_text(image: np.ndarray, text: str, origin: tuple[int, int], size: int, color: Color) -> None:
    """Draws on `image` (H, W, 3) in place. `origin` is the baseline's left end, and `size` is in pixels."""
    alpha, descent = _render_text(text, size)
    left = origin[0]
    top = origin[1] + descent - len(alpha)
    alpha = alpha[max(-top, 0) :, max(-left, 0) :]
    patch = image[max(top, 0) :, max(left, 0) :][: alpha.shape[0], : alpha.shape[1]]
    alpha = alpha[: patch.shape[0], : patch.shape[1], None]
    patch[:] = np.round(patch * (1 - alpha) + alpha * color)


def measure_text_width(text: str, size: int) -> int:
    return _render_text(text, size)[0].shape[1]


@lru_cache(maxsize=1024)
def _render_text(text: str, size: int) -> tuple[np.ndarray, int]:
    """Returns the opacity (H, W), from 0 to 1, and its row count below the baseline."""
    from matplotlib import font_manager

    text = " ".join(text.split())
    if not text:
        return np.zeros((0, 0)), 0
    font = font_manager.get_font(_select_font_paths(text))
    font.set_size(size, _POINTS_PER_INCH)
    font.set_text(text)
    font.draw_glyphs_to_bitmap()
    return np.asarray(font.get_image()) / 255, round(font.get_descent() / _SUBPIXELS)


def _select_font_paths(text: str) -> list[str]:
    """DejaVu Sans has Latin, Cyrillic, Greek, Arabic and Hebrew. Installed fonts add the scripts that both lack."""
    from matplotlib import font_manager

    candidates = [font_manager.findfont("DejaVu Sans"), str(noto_cjk_sans_jp_regular.FONT_PATH)]
    candidates += sorted(
        font.fname
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight in (400, "normal") and "Last Resort" not in font.name
    )
    paths = candidates[:1]
    missing_codes = set(map(ord, text))
    for path in candidates:
        if not missing_codes:
            break
        if Path(path).exists() and (codes := set(filter(font_manager.get_font(path).get_char_index, missing_codes))):
            paths.append(path)
            missing_codes -= codes
    return list(dict.fromkeys(paths))
