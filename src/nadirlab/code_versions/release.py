"""Replaces the hashes of nadirlab's unedited definitions by one version, so that an upgrade keeps runs valid."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

# Increase it in any release that changes the pixels, weights or metrics of a run.
NUMERICS_VERSION = 1
RELEASE_PREFIX = "numerics-"
# A line of `name hash` for each definition, as shipped. scripts/update_manifest.py writes it.
MANIFEST_PATH = Path(__file__).with_name("manifest.txt")


@cache
def load_manifest() -> dict[str, str]:
    return dict(line.split() for line in MANIFEST_PATH.read_text(encoding="utf-8").splitlines())


def apply_release_version(hashes: Mapping[str, str]) -> dict[str, str]:
    """Dotted name → version: the release's for a definition that is as shipped, and otherwise its hash."""
    manifest, release = load_manifest(), f"{RELEASE_PREFIX}{NUMERICS_VERSION}"
    return {name: release if manifest.get(name) == value else value for name, value in hashes.items()}


def select_edited(versions: Mapping[str, str]) -> dict[str, str]:
    """The user's own definitions, and those of nadirlab that the user has edited."""
    return {name: version for name, version in versions.items() if not version.startswith(RELEASE_PREFIX)}
