"""Versions of the code behind a result, which change only when the result could."""

from nadirlab.code_versions.reachability import hash_reachable_code
from nadirlab.code_versions.release import NUMERICS_VERSION, apply_release_version, select_edited
from nadirlab.serialization import compute_digest


def compute_code_digest(*roots: str) -> str:
    """A digest of the nadirlab definitions that the dotted names `roots` reach."""
    return compute_digest(NUMERICS_VERSION, select_edited(apply_release_version(hash_reachable_code(roots))))
