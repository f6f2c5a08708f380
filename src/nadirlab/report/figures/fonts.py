"""Fallback fonts for characters that Matplotlib's default font lacks, such as Chinese class names."""

import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib as mpl
import noto_cjk_sans_jp_regular
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text

PLACEHOLDER_FAMILY = "Last Resort"  # Matplotlib ships it, and it maps every character to a box


def select_font_families(text: str) -> list[str]:
    """Returns a `font.family` list that covers `text`. Prints a warning for characters that no font has."""
    families = list(mpl.rcParams["font.family"])
    missing_characters = _find_missing_characters(text, _get_default_font_path())
    candidates = _iterate_fallback_fonts()
    while missing_characters and (font := next(candidates, None)):
        still_missing = _find_missing_characters("".join(missing_characters), font.fname)
        if still_missing != missing_characters:
            families.append(font.name)
            missing_characters = still_missing
    if missing_characters:
        print(
            f"No installed font has these characters of the figures' labels: {''.join(sorted(missing_characters))}. "
            f"Install one, such as Noto Sans for that script, and delete the font list in {mpl.get_cachedir()}",
            file=sys.stderr,
            flush=True,
        )
    return families


def outline_fallback_text(figure: Figure) -> None:
    """Draws text that needs a fallback font as paths. Matplotlib would embed an OpenType font as invalid TrueType."""
    default_font_path = _get_default_font_path()
    for artist in figure.findobj(Text):
        if _find_missing_characters(artist.get_text(), default_font_path):
            artist.set_path_effects([Normal()])


def _get_default_font_path() -> str:
    return font_manager.findfont(font_manager.FontProperties())


def _find_missing_characters(text: str, font_path: str) -> set[str]:
    font = font_manager.get_font(font_path)
    visible_characters = {character for character in text if character.isprintable() and not character.isspace()}
    return {character for character in visible_characters if not font.get_char_index(ord(character))}


def _iterate_fallback_fonts() -> Iterator[font_manager.FontEntry]:
    """Noto Sans CJK, and then the regular styles of the installed fonts."""
    yield _register_cjk_font()
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        is_regular = font.style == "normal" and font.weight in (400, "normal")
        # The cached font list can name a file that has been uninstalled.
        if is_regular and PLACEHOLDER_FAMILY not in font.name and Path(font.fname).exists():
            yield font


def _register_cjk_font() -> font_manager.FontEntry:
    """This one file covers simplified and traditional Chinese, Japanese and Korean."""
    path = str(noto_cjk_sans_jp_regular.FONT_PATH)
    if all(font.fname != path for font in font_manager.fontManager.ttflist):
        font_manager.fontManager.addfont(path)
    return font_manager.ttfFontProperty(font_manager.get_font(path))
