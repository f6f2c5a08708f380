"""Run records, from which every table is built. docs/results.md describes each field."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nadirlab.config.schema import Config
from nadirlab.runs.data_summary import DataSummary
from nadirlab.runs.measurements import Complexity, Latency, Metrics
from nadirlab.serialization import compute_digest

RunStatus = Literal["running", "finished", "failed", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Fingerprints:
    config: str  # without the seed
    data: str
    code: str  # the training and evaluation pipeline, which all rows share
    modules: str  # this row's detector and loss


@dataclass(frozen=True, kw_only=True)
class RunVersion:
    fingerprints: Fingerprints
    definitions: dict[str, str]  # dotted name → hash


@dataclass(frozen=True, kw_only=True)
class Environment:
    device: str
    precision: str
    threads: int
    workers: int
    system: str
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class WeightSummary:
    """The result of `weights=`. The lists hold tensor names."""

    matched: int
    adapted: list[str]
    new: list[str]
    skipped: list[str]
    share: float  # of the detector's parameter values


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    epochs: int
    reported_epoch: int
    steps: int
    cuda_graphs: bool = False
    crop: int
    seconds: float


class EvaluationKey(NamedTuple):
    """Metrics are comparable only if their keys are equal."""

    split_fingerprint: str
    protocol: str
    tiling: str = ""  # a digest, if tiles are evaluated in place of whole scenes


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    name: str
    seed: int
    choices: dict[str, str]  # group → option
    changes: dict[str, Any]  # dotted key → value, wherever the config differs from those options
    config: Config
    fingerprints: Fingerprints
    data: DataSummary
    environment: Environment | None = None
    started: str
    status: RunStatus = "running"
    error: str | None = None
    weights: WeightSummary | None = None
    training: TrainingSummary | None = None
    metrics: Metrics | None = None
    cost: Complexity | None = None
    latency: Latency | None = None
    wandb_id: str | None = None
    accepted: RunVersion | None = None
    definitions: dict[str, str] = field(default_factory=dict)

    @property
    def version(self) -> RunVersion:
        """The run's own version, unless `accept_stale` accepted it for another."""
        return self.accepted or RunVersion(fingerprints=self.fingerprints, definitions=self.definitions)

    @property
    def code_hashes(self) -> dict[str, str]:
        """The hash of each definition and, under `nadirlab`, of the shared pipeline."""
        return self.version.definitions | {"nadirlab": self.version.fingerprints.code}

    @property
    def identity(self) -> str:
        return compute_digest(self.version.fingerprints, self.seed)

    @property
    def evaluation_key(self) -> EvaluationKey:
        tiling = self.data.tiling if self.config.data.score == "tiles" else None
        return EvaluationKey(self.data.scored, self.config.protocol, compute_digest(tiling) if tiling else "")


@dataclass(frozen=True, kw_only=True)
class FinishedRun(RunRecord):
    status: RunStatus = "finished"
    environment: Environment = field()
    training: TrainingSummary = field()
    metrics: Metrics = field()
    cost: Complexity = field()


@dataclass(frozen=True)
class ExternalResult:
    """Another tool's predictions, evaluated as a row of a study."""

    name: str
    source: str
    scored: str  # the fingerprint of the evaluated split
    metrics: Metrics

    @property
    def evaluation_key(self) -> EvaluationKey:
        return EvaluationKey(self.scored, self.metrics.protocol)
