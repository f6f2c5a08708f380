"""Record the current source as the shipped code, so that runs of earlier releases stay valid under it.

    python scripts/update_manifest.py

If the change alters the pixels, weights or metrics of any run, also increase NUMERICS_VERSION in
src/nadirlab/code_versions/release.py. Do not run this after editing nadirlab for your own experiments: the edit would
no longer make your runs stale.
"""

from pathlib import Path

from nadirlab.code_versions.module_source import parse_definition, parse_module
from nadirlab.code_versions.release import MANIFEST_PATH

SOURCE_DIRECTORY = Path(__file__).parents[1] / "src"
UNREACHABLE_PACKAGES = ("cli", "sweeps", "workflows", "report")  # import-linter keeps training from importing them


def format_manifest() -> str:
    lines = []
    for path in (SOURCE_DIRECTORY / "nadirlab").rglob("*.py"):
        parts = path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts
        if parts[1] not in UNREACHABLE_PACKAGES:
            module = ".".join(parts).removesuffix(".__init__")
            lines += [
                f"{module}.{name} {parse_definition(module, name).hash}\n" for name in parse_module(module).statements
            ]
    return "".join(sorted(lines))


if __name__ == "__main__":
    MANIFEST_PATH.write_text(format_manifest(), encoding="utf-8", newline="\n")
