"""The `hydra/launcher` group. Hydra's plugins define its keys, and nadirlab.sweeps.launcher acts on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from omegaconf import DictConfig, OmegaConf

from nadirlab.errors import ConfigError

LauncherKind = Literal["basic", "joblib", "local", "slurm"]
KINDS_BY_CLASS: dict[str, LauncherKind] = {
    "BasicLauncher": "basic",
    "JoblibLauncher": "joblib",
    "LocalLauncher": "local",
    "SlurmLauncher": "slurm",
}
# Options that would have no effect, each with the values that describe what the launcher does anyway.
FIXED_OPTIONS: dict[str, dict[str, tuple]] = {
    "joblib": {
        "backend": ("loky", None),
        "prefer": ("processes",),
        "require": (None,),
        "batch_size": ("auto", "1"),
        "inner_max_num_threads": (None,),
        "temp_folder": (None,),
        "max_nbytes": (None,),
        "mmap_mode": ("r",),
    },
}


@dataclass(frozen=True)
class LauncherConfig:
    kind: LauncherKind
    name: str  # the option of hydra/launcher
    is_explicit: bool  # whether an override chose it
    options: Mapping[str, Any]  # hydra.launcher.*, with interpolations resolved for one run

    @property
    def is_local(self) -> bool:
        return self.kind != "slurm"


def read_launcher_config(hydra_config: DictConfig, overrides: Sequence[str]) -> LauncherConfig:
    options: Any = OmegaConf.to_container(hydra_config.launcher, resolve=True)
    name = hydra_config.runtime.choices["hydra/launcher"]
    kind = KINDS_BY_CLASS.get(options.pop("_target_").rpartition(".")[2])
    if kind is None:
        raise ConfigError(f"hydra/launcher={name} is not supported; choose basic, joblib, slurm or submitit_local")
    job_count = options.get("n_jobs", -1)
    if job_count < 1 and job_count != -1:
        raise ConfigError(f"hydra.launcher.n_jobs={job_count}: it must be at least 1, or -1 for the default")
    for key in ("nodes", "tasks_per_node"):
        if (options.get(key) or 1) > 1:
            raise ConfigError(
                f"hydra.launcher.{key}={options[key]}: a job is one task; for several GPUs, set devices=N"
            )
    for key, allowed_values in FIXED_OPTIONS.get(kind, {}).items():
        if options[key] not in allowed_values:
            raise ConfigError(f"hydra.launcher.{key}={options[key]} has no effect on nadirlab's jobs; remove it")
    if hydra_config.job.chdir:
        raise ConfigError("hydra.job.chdir is not supported; results_dir sets where jobs write")
    is_explicit = any(override.startswith("hydra/launcher") for override in overrides)
    return LauncherConfig(kind, name, is_explicit, options)
