"""Finds the classes, functions and constants that some code refers to, directly or indirectly."""

import pkgutil
import sysconfig
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path

from nadirlab.code_versions.module_source import MODULE_BODY, find_module_spec, parse_definition, parse_module
from nadirlab.errors import ConfigError

VERSIONED_LIBRARIES = ("lightning", "numpy", "timm", "torch", "torchvision")  # a run's record has their versions


def hash_reachable_code(
    roots: Collection[str], other_names: Iterable[str] = (), is_excluded: Callable[[str, str], bool] | None = None
) -> dict[str, str]:
    """Dotted name → hash, for all code that is reachable from the dotted names `roots` and `other_names`.

    Each root must exist. Installed packages are followed only if they hold a root, or are nadirlab.
    `is_excluded` takes a module and a name in it, and stops the search there.
    """
    for root in roots:
        _check_root(root)
    packages = {"nadirlab", *(root.partition(".")[0] for root in roots)}
    hashes: dict[str, str] = {}
    pending, visited = [*roots, *other_names], set()
    while pending:
        path = pending.pop()
        if not _is_tracked(path.partition(".")[0], packages):
            continue
        module, name, attributes = _split_path(path)
        # A set, because a star import of a module that is created at run time lengthens a path indefinitely.
        if (key := (module, name, frozenset(attributes))) in visited:
            continue
        visited.add(key)
        source = parse_module(module)
        if not name:  # the module itself is used as a value
            pending += [f"{module}.{member}" for member in source.statements]
        elif name in source.statements:
            if not (is_excluded and is_excluded(module, name)):
                definition = parse_definition(module, name)
                hashes[f"{module}.{name}"] = definition.hash
                pending += [*definition.references, f"{module}.{MODULE_BODY}"]
        elif name != MODULE_BODY:
            origins = source.imports.get(name) or [f"{origin}.{name}" for origin in source.imports.get("*", [])]
            pending += [".".join([origin, *attributes]) for origin in origins]
            pending.append(f"{module}.{MODULE_BODY}")
    return dict(sorted(hashes.items()))


def _check_root(root: str) -> None:
    try:
        pkgutil.resolve_name(root)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot compute the code fingerprint: {root} does not resolve ({error})") from error
    if find_module_spec(root.partition(".")[0]) is None:
        raise ConfigError(f"cannot compute the code fingerprint: {root} has no source file; define it in a .py module")


def _is_tracked(package: str, packages: Collection[str]) -> bool:
    if package in VERSIONED_LIBRARIES or (spec := find_module_spec(package)) is None:
        return False
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return package in packages or not all(map(_is_installed, locations))


@cache
def _is_installed(location: str) -> bool:
    """In any environment, since a cluster's modules and `pip install --user` stack several."""
    path = Path(location)
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool({"site-packages", "dist-packages"} & {*path.parts})


def _split_path(path: str) -> tuple[str, str, list[str]]:
    """The module that a dotted path starts with, the name in that module, and the name's attributes."""
    module, *parts = path.split(".")
    while parts and _is_package(module) and find_module_spec(f"{module}.{parts[0]}"):
        module += f".{parts.pop(0)}"
    return module, parts[0] if parts else "", parts[1:]


def _is_package(module: str) -> bool:
    spec = find_module_spec(module)
    return spec is not None and spec.submodule_search_locations is not None
