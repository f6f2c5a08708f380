"""Composes overrides into run specs: each run's resolved config, and the options and changes that describe it."""

import copy
import difflib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from nadirlab.config.experiments import register_experiments
from nadirlab.config.identity import OMITTED_DEFAULTS
from nadirlab.config.launcher import LauncherConfig, read_launcher_config
from nadirlab.config.overrides import RunOverrides, expand_overrides
from nadirlab.config.schema import DEFAULT_OPTIONS, GROUPS, PLACEMENT_KEYS, Config
from nadirlab.config.sweeper import TuningConfig, extract_tuning_config
from nadirlab.config.validation import MAX_SEED, build_schema_node, validate_config
from nadirlab.errors import ConfigError
from nadirlab.serialization import flatten_keys

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has conf/ and experiments/ inside the package, and a checkout at its root.
_IS_WHEEL = (_PACKAGE_DIRECTORY / "conf" / "train.yaml").is_file()
_RESOURCE_DIRECTORY = _PACKAGE_DIRECTORY if _IS_WHEEL else _PACKAGE_DIRECTORY.parents[1]
CONFIG_DIRECTORY = _RESOURCE_DIRECTORY / "conf"
CONFIG_NAME = "train"

# `${by_task:{detect: A, obb: B}}`
OmegaConf.register_resolver("by_task", lambda values, *, _root_: values.get(_root_.task), replace=True)


@dataclass(frozen=True)
class RunSpec:
    config: Config
    choices: dict[str, str]  # group → the option nearest to the config's content
    changes: dict[str, Any]  # dotted key → value, wherever the config differs from those options
    label: str  # the overrides that distinguish it from the other runs of its sweep
    overrides: list[str]
    launcher: LauncherConfig
    module_directories: list[Path]  # must be on sys.path for the config's `_target_`s
    has_auto_seed: bool = False  # then the specs are those of the first round
    tuning: TuningConfig | None = None  # then the searched keys have central values, until the row is tuned


class Composer:
    """Composes runs from the built-in options and those under `config_dir`."""

    def __init__(self, config_dir: str | None = None) -> None:
        ConfigStore.instance().store("schema", build_schema_node(), replace=True)
        self._module_directories = add_module_directories(config_dir)
        self._loader = _create_loader([CONFIG_DIRECTORY, *self._module_directories[1:]])
        self._option_values: dict[tuple[str, str], dict[str, Any]] = {}

    def register_experiments(self) -> None:
        register_experiments(parent / "experiments" for parent in (_RESOURCE_DIRECTORY, *self._module_directories))

    def compose_runs(self, overrides: Sequence[str], allows_sweep: bool = True) -> list[RunSpec]:
        if any(override.lstrip("+").startswith("experiment") for override in overrides):
            self.register_experiments()
        with self._convert_hydra_errors():
            tuning, overrides = extract_tuning_config(overrides, self._loader, CONFIG_NAME)
            if tuning and not allows_sweep:
                raise ConfigError("hydra/sweeper trains several runs; add -m")
            examples = {key: domain.list_examples() for key, domain in tuning.space.items()} if tuning else {}
            overrides += [f"{key}={values[0]}" for key, values in examples.items()]
            specs = list(self._compose_sweep(expand_overrides(overrides, self._loader, allows_sweep)))
        for key, values in examples.items():
            for value in values[1:]:  # so that an invalid bound is refused before any trial
                self.apply_overrides(specs[0], [f"{key}={value}"])
        return [replace(spec, tuning=tuning) for spec in specs]

    def apply_overrides(self, spec: RunSpec, overrides: Sequence[str]) -> RunSpec:
        """Compose `spec` again, with `overrides` in place of its overrides of the same keys."""
        keys = {override.partition("=")[0] for override in overrides}
        kept_overrides = [override for override in spec.overrides if override.partition("=")[0] not in keys]
        with self._convert_hydra_errors():
            run = RunOverrides([*kept_overrides, *overrides], spec.label, spec.has_auto_seed)
            return self._build_spec(run, self._compose_config(run))

    @contextmanager
    def _convert_hydra_errors(self) -> Iterator[None]:
        try:
            yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
            raise ConfigError(self._describe_error(error)) from error

    def _load_config(self, name: str, overrides: Sequence[str] = ()) -> DictConfig:
        return self._loader.load_configuration(name, list(overrides), RunMode.RUN)

    def _compose_sweep(self, runs: Sequence[RunOverrides]) -> Iterator[RunSpec]:
        """Hydra takes 0.15 s for a config, so a row's seeds share one, unless an interpolation may read the seed."""
        first_specs: dict[tuple[str, ...], RunSpec] = {}
        for run in runs:
            seeds = [match for override in run.overrides if (match := re.fullmatch(r"seed=(0|[1-9][0-9]*)", override))]
            row = tuple(override for override in run.overrides if not seeds or override != seeds[0][0])
            if seeds and row in first_specs and (seed := int(seeds[0][1])) <= MAX_SEED:
                spec = first_specs[row]
                yield replace(spec, config=replace(spec.config, seed=seed), label=run.label, overrides=run.overrides)
                continue
            composed = self._compose_config(run)
            spec = self._build_spec(run, composed)
            if not re.search(r"\$\{[^}]*seed", str(composed)):
                first_specs[row] = spec
            yield spec

    def _compose_config(self, run: RunOverrides) -> DictConfig:
        return self._load_config(CONFIG_NAME, list(map(_force_placement_key, run.overrides)))

    def _build_spec(self, run: RunOverrides, composed: DictConfig) -> RunSpec:
        job_config = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        unresolved: Any = OmegaConf.to_container(job_config)
        config = validate_config(job_config)
        for key in ("max_seeds", "max_hours"):
            if getattr(config, key) is not None and not run.has_auto_seed:
                raise ConfigError(f"{key}={getattr(config, key)} has no effect without seed=auto")
        if config.tuning:
            raise ConfigError("tuning cannot be set; hydra/sweeper=optuna records its search there")
        resolved_values = config.flatten_keys()
        choices: dict[str, str] = {}
        changes: dict[str, Any] = {}
        for group in GROUPS:
            option = composed.hydra.runtime.choices.get(group)
            if option is None:
                raise ConfigError(f"the group {group} cannot be removed; choose one of its options")
            values = flatten_keys({group: unresolved[group]})
            choices[group] = self._find_nearest_option(group, option, values)
            changes |= {key: resolved_values.get(key) for key in self._find_changed_keys(group, choices[group], values)}
        choices["data"] = config.data.name
        launcher = read_launcher_config(composed.hydra, run.overrides)
        return RunSpec(
            config, choices, changes, run.label, run.overrides, launcher, self._module_directories, run.has_auto_seed
        )

    def _find_nearest_option(self, group: str, option: str, values: dict[str, Any]) -> str:
        """Hydra's choice is still `none` after `+attention@neck.attention=se`, so the content decides."""
        if group not in DEFAULT_OPTIONS or not self._find_changed_keys(group, option, values):
            return option

        def has_all_targets(candidate: str) -> bool:
            option_values = self._load_option(group, candidate)
            return all(values.get(key) == value for key, value in option_values.items() if key.endswith("_target_"))

        def count_changes(candidate: str) -> int:
            return len(self._find_changed_keys(group, candidate, values))

        builtin_options = [path.stem for path in sorted((CONFIG_DIRECTORY / group).glob("*.yaml"))]
        return min(filter(has_all_targets, [option, *builtin_options]), key=count_changes, default=option)

    def _find_changed_keys(self, group: str, option: str, values: dict[str, Any]) -> list[str]:
        # An option file may omit a key whose default is in the schema.
        defaults = {key: value for key, value in OMITTED_DEFAULTS.items() if key in values}
        defaults |= self._load_option(group, option)
        keys = [key for key in defaults | values if not key.endswith("_partial_")]
        return [key for key in keys if defaults.get(key) != values.get(key)]

    def _load_option(self, group: str, option: str) -> dict[str, Any]:
        """Dotted key → value in the option's file, before any override."""
        if (group, option) not in self._option_values:
            content: Any = OmegaConf.to_container(self._load_config(f"{group}/{option}"))
            self._option_values[group, option] = flatten_keys({group: content.get(group, {})})
        return self._option_values[group, option]

    def _describe_error(self, error: BaseException) -> str:
        if isinstance(error, MissingConfigException) and error.missing_cfg_file:
            group, _, option = error.missing_cfg_file.rpartition("/")
            options = ", ".join(error.options or [])
            return f"{group}={option} does not exist; choose from {options}, or add your own with --config-dir"
        if isinstance(error, MissingMandatoryValue):
            return f"{error.full_key} needs a value, as in {error.full_key}=..."
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        if isinstance(cause, OmegaConfBaseException):
            if isinstance(cause, KeyError | AttributeError):
                return f"there is no key {cause.full_key}; {self._suggest_key(str(cause.full_key))}"
            return f"{cause.full_key}: {str(cause).splitlines()[0]}"
        if isinstance(error, OverrideParseException) and "grammar" in str(error):
            return f"cannot parse {error.override}; write KEY=VALUE, and quote special characters: \"KEY='a (b)'\""
        return re.sub(r"\s*Config search path:.*", "", str(error), flags=re.DOTALL)

    def _suggest_key(self, unknown_key: str) -> str:
        group = unknown_key.partition(".")[0]
        if group in GROUPS:
            options = self._loader.get_group_options(group)
            if owners := [option for option in options if unknown_key in self._load_option(group, option)]:
                return f"only {group}={', '.join(owners)} can take it"
        defaults: Any = OmegaConf.to_container(self._load_config(CONFIG_NAME))
        known_keys = [*flatten_keys(defaults), *GROUPS, "experiment"]
        if matches := difflib.get_close_matches(unknown_key, known_keys, n=1, cutoff=0.75):
            return f"did you mean {matches[0]}?"
        return "--help lists the keys, and +KEY=VALUE adds one to a module"


def _force_placement_key(override: str) -> str:
    """An option's file need not list `parts` or `levels`, so these are set whether or not they exist."""
    group, _, key = override.partition("=")[0].lstrip("+").partition(".")
    return f"++{override.lstrip('+')}" if key in PLACEMENT_KEYS.get(group, ()) else override


def _create_loader(directories: Sequence[Path]) -> ConfigLoader:
    """The loader behind `hydra.compose`. The caller's own Hydra instance, if it has one, stays as it is."""
    caller_instance = GlobalHydra.instance()
    GlobalHydra.set_instance(copy.copy(caller_instance))
    try:
        GlobalHydra.instance().clear()
        hydra.initialize_config_search_path([f"file://{directory}" for directory in directories], CONFIG_NAME)
        return GlobalHydra.instance().config_loader()
    finally:
        GlobalHydra.set_instance(caller_instance)


def add_module_directories(config_dir: str | None) -> list[Path]:
    """Add the working directory and `config_dir` to sys.path, and return them."""
    directories = [Path.cwd()]
    if config_dir is not None:
        _validate_config_directory(Path(config_dir))
        directories.append(Path(config_dir).resolve())
    sys.path += [str(directory) for directory in directories if str(directory) not in sys.path]
    return directories


def _validate_config_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise ConfigError(f"--config-dir {directory} is not a directory")
    for path in directory.glob("*/*.yaml"):
        builtin_path = CONFIG_DIRECTORY / path.relative_to(directory)
        if builtin_path.exists() and not builtin_path.samefile(path):
            raise ConfigError(f"{path} has the name of a built-in option, which would be used instead; rename it")
