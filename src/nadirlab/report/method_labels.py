"""Labels a section's rows as a paper does: `YOLOv5n`, `+ SE`, `+ SE (30 epochs)`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nadirlab.config.schema import DEFAULT_OPTIONS, GROUPS
from nadirlab.report.display_names import DisplayNames
from nadirlab.report.row_labels import NAME_KEY, RowLabels, Settings
from nadirlab.report.run_groups import RunGroup


@dataclass(frozen=True)
class MethodLabeler:
    rows: Sequence[RunGroup]  # the first is the baseline
    labels: RowLabels
    row_names: Mapping[RunGroup, str]
    names: DisplayNames

    def build_labels(self) -> dict[RunGroup, str]:
        """Unique labels. If two rows would share one, each also shows its name in the CSV files."""
        labels = {row: self.get_custom_label(row) or self.describe_row(row) for row in self.rows}
        while duplicates := {label for label, count in Counter(labels.values()).items() if count > 1}:
            for row, label in labels.items():
                if label in duplicates:
                    labels[row] = f"{label} ({self.row_names[row]})"
        return labels

    def get_custom_label(self, row: RunGroup) -> str | None:
        """The name for this row alone. One for an experiment's row also applies to that row's variations."""
        if self.row_names[row] == row.first_run.config.row:
            return None
        return self.names.custom_names.get(f"{NAME_KEY}={self.row_names[row]}")

    def describe_row(self, row: RunGroup, omitted_key: str | None = None) -> str:
        """The method and, in parentheses, the settings that distinguish the row."""
        config = row.first_run.config
        settings = self._get_settings(row)
        name = self.names.custom_names.get(f"{NAME_KEY}={config.row}") or config.row_label
        if not name and config.row != "baseline":
            name = config.row

        if name:
            variations = [self._get_settings(other) for other in self.rows if other.first_run.config.row == config.row]
            keys = [key for key in settings if any(other[key] != settings[key] for other in variations)]
        else:
            name = self._describe_architecture(row)
            keys = [key for key in settings if key not in ("model", NAME_KEY, *DEFAULT_OPTIONS)]
        phrases = [
            self.names.describe_setting(key, settings[key])
            for key in keys
            if key != omitted_key and self._is_informative(row, key)
        ]
        if config.tuning and not all(other.first_run.config.tuning for other in self.rows):
            phrases.append("tuned")
        return f"{name} ({', '.join(phrases)})" if phrases else name

    def describe_modifications(self, row: RunGroup) -> str:
        """The row's non-default modules and its other distinguishing settings, without its model."""
        phrases = self._list_modules(row)
        for key, value in self._get_settings(row).items():
            if key not in ("model", NAME_KEY, *DEFAULT_OPTIONS) and self._is_informative(row, key):
                phrases.append(self.names.describe_setting(key, value))
        return ", ".join(phrases)

    def describe_base(self, row: RunGroup, label: str) -> str:
        """The row's model, and the modules that all rows have and that `label` omits."""
        shared_modules = [
            module
            for module in self._list_modules(row)
            if module not in label and all(module in self._list_modules(other) for other in self.rows)
        ]
        return " + ".join([self.names.format_value("model", row.model_name), *shared_modules])

    def _describe_architecture(self, row: RunGroup) -> str:
        """Only the additions, if every row is the baseline's model with all of the baseline's modules."""
        baseline = self.rows[0]
        modules = self._list_modules(row)
        baseline_modules = self._list_modules(baseline)
        extends_baseline = all(
            other.model_name == baseline.model_name and set(baseline_modules) <= set(self._list_modules(other))
            for other in self.rows
        )
        if extends_baseline and (additions := [module for module in modules if module not in baseline_modules]):
            return "+ " + " + ".join(additions)
        return " + ".join([self.names.format_value("model", row.model_name), *modules])

    def _list_modules(self, row: RunGroup) -> list[str]:
        return [self.names.format_value(group, option) for group, option in row.changed_options.items()]

    def _is_informative(self, row: RunGroup, key: str) -> bool:
        """False for the baseline's value, and for a value that follows from the row's options or its tuning."""
        if (tuning := row.first_run.config.tuning) and key in tuning.space:
            return False
        if key == "epochs":
            return True
        baseline = self.rows[0]
        if self._get_settings(row)[key] == self._get_settings(baseline)[key]:
            return False
        if "." in key and key.partition(".")[0] in GROUPS:
            changes = {*row.first_run.changes, *baseline.first_run.changes}
            return key in changes or f"{key}._target_" in changes
        return True

    def _get_settings(self, row: RunGroup) -> Settings:
        return self.labels.varying[self.rows.index(row)]
