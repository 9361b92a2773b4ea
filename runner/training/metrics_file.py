"""metrics.csv: one row for each logged step, across restarts."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from runner.console.text import escape_csv_cell
from runner.system.atomic import sync, write_text

_POSITION = ["step", "stage", "epoch"]


class CsvLogger(Logger):
    """Merges all that is logged during an optimizer step, and the validation after it, into a row.

    The training loop says which step is under way; outside a fit nothing is recorded.
    """

    def __init__(self, save_dir: str) -> None:
        super().__init__()
        self._path = Path(save_dir) / "metrics.csv"
        self._columns = list(_POSITION)
        self._row: dict[str, Any] | None = None
        self._written = 0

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
        """Takes any call and does nothing, for modules that write to TensorBoard's directly."""
        return DummyLogger().experiment

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._row is not None:
            for name, value in metrics.items():
                if name not in _POSITION:
                    self._row[escape_csv_cell(name)] = float(value)

    def cut(self, step: int) -> None:
        """Drop the rows after `step`, which are about to be logged again."""
        columns, rows = self._read()
        self._columns, self._written = columns or list(_POSITION), step
        self._rewrite([row for row in rows if int(row["step"]) <= step])

    def begin(self, step: int, stage: str, epoch: int) -> None:
        if self._row is None or self._row["step"] != step:
            self.end()
            self._row = {"step": step, "stage": stage, "epoch": epoch}

    def end(self, *, durably: bool = False) -> None:
        """Write the row that is under way."""
        row, self._row = self._row, None
        if row and len(row) > len(_POSITION) and row["step"] > self._written:
            self._written = row["step"]
            if new := [name for name in row if name not in self._columns]:
                self._columns += new
                self._rewrite([*self._read()[1], row])
            else:
                with self._path.open("a", encoding="utf-8", newline="") as file:
                    csv.DictWriter(file, self._columns).writerow(row)
        if durably and self._path.exists():
            sync(self._path)

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        if not self._path.exists():
            return [], []
        text = self._path.read_text(encoding="utf-8-sig", errors="replace")
        # A kill can leave half a line at the end.
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        rows = [row for row in reader if (row.get("step") or "").isdigit() and None not in row]
        return list(reader.fieldnames or []), rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        write_text(self._path, text.getvalue())
