"""Parses the split that a directory or file name refers to."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
UNSPLIT = "all"  # the only split of a dataset that defines none
TRAINVAL = "trainval"
UNION = "union"  # any other combination of splits, such as HRSID's `train_test2017`

_SPLIT_BY_WORD = {word: split for split, words in SPLIT_NAMES.items() for word in words} | {TRAINVAL: TRAINVAL}
_GENERIC_WORD = (
    "(?:jpeg|png|all)?images?|imgs?|labels?|annotations?|instances|coco|obj|data|dataset|set|(?:auto)?split|list"
)
_SPLIT_TOKEN = re.compile(f"({'|'.join(_SPLIT_BY_WORD)})(?:{_GENERIC_WORD})?")
_SHORT_SPLIT_WORD = "(?:trainval|train|valid|val|test)"
_SPLIT_AFFIX = re.compile(f"(?i)^{_SHORT_SPLIT_WORD}([_-]|(?=im|label))|[_-]{_SHORT_SPLIT_WORD}(?![a-z])")
_IMAGE_DIRECTORY = re.compile("(png|all)?images?|imgs?|jpegimages.*", re.IGNORECASE)


@dataclass(frozen=True)
class SplitName:
    split: str  # a key of SPLIT_NAMES, TRAINVAL or UNION
    qualifiers: frozenset[str]  # the other words and numbers: `day` in `train_day`, `2017` in `train2017`

    @property
    def is_plain(self) -> bool:
        """Whether the name can only be a split's, unlike `train_station`."""
        return all(qualifier.isdecimal() for qualifier in self.qualifiers)


@cache
def parse_split_name(name: str) -> SplitName | None:
    """Returns None if no whole word of `name` is a split: `valley` and `latest` are not."""
    tokens = re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits, qualifiers = set(), set()
    for token in tokens:
        if match := _SPLIT_TOKEN.fullmatch(token):
            splits.add(_SPLIT_BY_WORD[match[1]])
        elif not re.fullmatch(_GENERIC_WORD, token):
            qualifiers.add(token)
    if not splits:
        return None
    if len(splits) == 1:
        return SplitName(splits.pop(), frozenset(qualifiers))
    return SplitName(TRAINVAL if splits == {"train", "val"} else UNION, frozenset(qualifiers))


def infer_split(name: str) -> str | None:
    split_name = parse_split_name(name)
    return split_name.split if split_name else None


def are_split_names_certain(names: Collection[SplitName]) -> bool:
    """Whether sibling names denote splits, and not sites that happen to contain a split word.

    They do if one is plain, or if two splits share their qualifiers, as `VisDrone-train` and `VisDrone-val` do.
    """
    if any(name.is_plain for name in names):
        return True
    return any(a.split != b.split and a.qualifiers <= b.qualifiers for a in names for b in names)


def ends_with_split_word(name: str) -> bool:
    """True for `VisDrone-DET-val` and `VisDrone-DET-test-dev`, and false for `test_site`."""
    return bool(re.search(f"(?i)({'|'.join(_SPLIT_BY_WORD)})[_-]?(dev|challenge)?$", name))


def drop_union_splits[T](candidates: dict[str, T]) -> dict[str, T]:
    """Keeps train, val and test. `trainval` becomes train if there is no train."""
    if "train" not in candidates and TRAINVAL in candidates:
        candidates = candidates | {"train": candidates[TRAINVAL]}
    return {split: candidates[split] for split in SPLIT_NAMES if split in candidates}


def strip_split_word(name: str) -> str:
    """`DOTA-v1.5_train_hbb` and `DOTA-v1.5_val_hbb` both become `DOTA-v1.5_hbb`."""
    return _SPLIT_AFFIX.sub("", name)


def is_image_directory_name(name: str) -> bool:
    return bool(_IMAGE_DIRECTORY.fullmatch(strip_split_word(name)))


def is_label_directory_name(name: str) -> bool:
    return strip_split_word(name).lower().startswith(("label", "ann"))
