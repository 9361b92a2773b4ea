"""Keep measurements on disk, where all searches on one float model share them."""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from runner.config.settings import Settings
from runner.runs import digests
from runner.runs import fingerprint as fp
from runner.runs.inputs import record, tracker
from runner.runs.inputs.tracker import InputTracker
from runner.system import file_watch, locks
from runner.system.atomic import write_text

# Part of every key: raise it when a measurement changes its meaning.
FORMAT = 1
_RECORD = "inputs"


class MeasurementCache:
    """One small file for each measurement, so that a kill loses only the one under way.

    With `inputs`, the folder also keeps a record of what its measurements were made from.
    """

    def __init__(self, folder: Path, inputs: InputTracker | None = None) -> None:
        self.folder = folder
        self._inputs = inputs
        self._recorded_reads: int | None = None
        folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def of(cls, settings: Settings, model: nn.Module) -> Self:
        """Open the cache for these float weights, and for the run's settings and inputs."""
        inputs = tracker.current()
        # The weights are hashed too: a rewound or extended training has the same config.
        basis = fp.without(inputs.identity, ("optimization", *fp.MEASURING))
        basis |= {"float": _weights_digest(model), "format": FORMAT}
        if inputs.fresh_start():
            basis["fresh"] = inputs.fresh_start()
        first = Path(settings.output_root, ".searches", fp.fingerprint(basis))

        folder = first
        for attempt in count(2):
            # The first release kept no record. Its measurements count for today's inputs.
            used = (record.read(folder / _RECORD) or record.InputRecord()).whole()
            if not inputs.changes(used):
                break
            folder = first.with_name(f"{first.name}-{attempt}")
        inputs.inherit(used)
        cache = cls(folder, inputs)
        cache._record_inputs()
        return cache

    def _record_inputs(self) -> None:
        """Write the record again if more has been read, as by a data set that loads on demand."""
        if self._inputs is None or self._inputs.reads() == self._recorded_reads:
            return
        self._recorded_reads = self._inputs.reads()
        record.write(self.folder / _RECORD, self._inputs.so_far())

    def _path(self, key: object) -> Path:
        return self.folder / f"{digests.of_value(key)[:24]}.json"

    def get(self, key: object) -> Any:
        """Return the stored value, or None if it is missing or damaged."""
        try:
            with file_watch.paused():
                return json.loads(self._path(key).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            return None

    def put(self, key: object, value: object) -> None:
        """Store a value as JSON, in one atomic write."""
        self._record_inputs()
        write_text(self._path(key), json.dumps(value))

    def get_or_measure(self, key: object, measure: Callable[[], object]) -> Any:
        """Return the stored value. If there is none, measure it while other jobs wait."""
        with self.locked(key):
            if self.get(key) is None:
                self.put(key, measure())
            return self.get(key)

    def locked(self, key: object) -> AbstractContextManager[None]:
        """Make other jobs that lock `key` wait for the length of the block."""
        path = self._path(key).with_suffix(".lock")
        return locks.held(path, "the job that makes the same measurement")


def _weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
