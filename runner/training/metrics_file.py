"""Write metrics.csv: one row for each logged step, across restarts."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from runner.console.text import escape_csv_cell
from runner.system.atomic import sync, write_text

_POSITION_COLUMNS = ["step", "stage", "epoch"]


class CsvLogger(Logger):
    """Merges all that is logged during an optimizer step, and the validation after it, into a row.

    The training loop says which step is under way; outside a fit nothing is recorded.
    """

    def __init__(self, save_dir: str) -> None:
        super().__init__()
        self._path = Path(save_dir) / "metrics.csv"
        self._columns = list(_POSITION_COLUMNS)
        self._row: dict[str, Any] | None = None
        self._last_written_step = 0

    @property
    def name(self) -> str:
        # A ModelCheckpoint of the user's writes below this name, away from our checkpoints.
        return "lightning"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    @property
    def experiment(self) -> Any:
        """Take any call and do nothing, for modules that use TensorBoard's writer directly."""
        return DummyLogger().experiment

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._row is None:
            return
        for name, value in metrics.items():
            if name not in _POSITION_COLUMNS:
                self._row[escape_csv_cell(name)] = float(value)

    def drop_rows_after(self, step: int) -> None:
        """Rewrite the file without the steps that are about to be logged again."""
        self._row = None
        columns, rows = self._read()
        self._columns = columns or list(_POSITION_COLUMNS)
        self._last_written_step = step
        self._rewrite([row for row in rows if int(row["step"]) <= step])

    def begin_row(self, step: int, stage: str, epoch: int) -> None:
        """Collect what is logged from here on under `step`. This writes the row before it."""
        if self._row is None or self._row["step"] != step:
            self.end_row()
            self._row = {"step": step, "stage": stage, "epoch": epoch}

    def end_row(self, *, durably: bool = False) -> None:
        """Write the row that is under way, unless it is empty or in the file already."""
        row = self._row
        self._row = None
        if row is not None:
            has_metrics = len(row) > len(_POSITION_COLUMNS)
            if has_metrics and row["step"] > self._last_written_step:
                self._append(row)
        if durably and self._path.exists():
            sync(self._path)

    def _append(self, row: dict[str, Any]) -> None:
        self._last_written_step = row["step"]
        new_columns = [name for name in row if name not in self._columns]
        if new_columns:
            self._columns += new_columns
            _, rows = self._read()
            self._rewrite([*rows, row])
        else:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        """Return the file's columns, and its well-formed rows."""
        if not self._path.exists():
            return [], []
        text = self._path.read_text(encoding="utf-8-sig", errors="replace")
        # A kill can leave half a line at the end.
        whole_lines = text[: text.rfind("\n") + 1]
        reader = csv.DictReader(io.StringIO(whole_lines))
        rows = [row for row in reader if _is_well_formed(row)]
        return list(reader.fieldnames or []), rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_text(self._path, text.getvalue())


def _is_well_formed(row: dict[Any, Any]) -> bool:
    has_extra_cells = None in row
    step = row.get("step") or ""
    return step.isdigit() and not has_extra_cells
