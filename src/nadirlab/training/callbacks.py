"""The callbacks that every run has: its history, and its progress display."""

import csv
import io
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from nadirlab.file_io import write_text

PROGRESS_INTERVAL_SECONDS = 30  # between lines within an epoch, without a terminal


class HistoryCallback(lightning.Callback):
    """Logs one row for each epoch. It must be the first callback, so that the others can read the row."""

    def __init__(self, curves_path: Path | None = None) -> None:
        self.curves_path = curves_path
        self.rows: list[dict[str, float]] = []

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.start_time = time.perf_counter() - (self.rows[-1]["seconds"] if self.rows else 0)

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        epoch, schedule = trainer.current_epoch, module.schedule
        step_count = schedule.step_counts[epoch]
        sums = module.wait_for_losses()
        means = trainer.strategy.reduce(torch.tensor(list(sums.values()), device=module.device)) / step_count
        row = {"epoch": epoch + 1, "lr": schedule.compute_hyperparameters(epoch, step_count - 1).lr}
        row |= {f"loss/{name}": mean for name, mean in zip(sums, means.tolist())}
        row |= module.validation_scores
        row["seconds"] = round(time.perf_counter() - self.start_time, 1)
        self.rows.append(row)
        # Lightning uses the key `step` as the loggers' x axis.
        values = row | {"step": epoch + 1}
        module.log_dict({key: torch.tensor(value, dtype=torch.float64) for key, value in values.items()})
        if self.curves_path and trainer.is_global_zero:
            write_text(self.curves_path, self._format_csv())

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]

    def _format_csv(self) -> str:
        text = io.StringIO()
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()


class ProgressCallback(lightning.Callback):
    """Shows a progress bar in a terminal. Without one, or if other jobs share it (`log_prefix`), prints lines."""

    def __init__(self, history: HistoryCallback, log_prefix: str) -> None:
        self.history, self.log_prefix = history, log_prefix
        description = TextColumn("  {task.description}", markup=False)
        self.bar = Progress(description, BarColumn(), TimeRemainingColumn(), transient=True)
        self.bar.disable = bool(log_prefix) or not self.bar.console.is_terminal

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        starts, epoch = module.schedule.epoch_starts, trainer.current_epoch
        self.task = self.bar.add_task(self._format_epoch(trainer), total=starts[-1], completed=starts[epoch])
        self.bar.start()
        self.bar.console.show_cursor()  # a process that is killed could not restore it

    def on_train_epoch_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.last_print_time = time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.bar.advance(self.task, len(batch.order))
        step, step_count = batch.first_step + len(batch.order), module.schedule.step_counts[trainer.current_epoch]
        is_due = time.monotonic() - self.last_print_time >= PROGRESS_INTERVAL_SECONDS
        if self.bar.disable and is_due and step < step_count:
            loss = sum(module.wait_for_losses().values()) / step
            self._print_line(f"{self._format_epoch(trainer)}  step {step}/{step_count}  loss {loss:.4f}")

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        row = self.history.rows[-1]
        loss = sum(value for key, value in row.items() if key.startswith("loss/"))
        line = f"{self._format_epoch(trainer)}  loss {loss:.4f}"
        if "val/map" in row:
            line += f"  mAP50 {100 * row['val/map50']:.1f}  mAP50-95 {100 * row['val/map']:.1f}"
        self.bar.update(self.task, description=line)
        if self.bar.disable:
            self._print_line(f"{line}  {row['seconds']:.0f} s")

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def _format_epoch(self, trainer: lightning.Trainer) -> str:
        return f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"

    def _print_line(self, line: str) -> None:
        print(f"  {self.log_prefix}{line}", flush=True)
        self.last_print_time = time.monotonic()
