"""Keep measurements on disk, where all searches on one float model share them."""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from runner.config.settings import Settings
from runner.runs import digests
from runner.runs import fingerprint as fp
from runner.system import locks
from runner.system.atomic import write_text

# Part of every key: raise it when a measurement changes its meaning.
FORMAT = 1


class MeasurementCache:
    """One small file for each measurement, so that a kill loses only the one under way."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    @classmethod
    def of(cls, settings: Settings, model: nn.Module) -> Self:
        """Open the cache for these float weights and the settings that measurements rest on."""
        # The weights are hashed too: a rewound or extended training has the same config.
        basis = fp.without(fp.identity(settings), ("optimization", *fp.MEASURING))
        key = fp.fingerprint({**basis, "float": _weights_digest(model), "format": FORMAT})
        return cls(Path(settings.output_root, ".searches", key))

    def _path(self, key: object) -> Path:
        return self._folder / f"{digests.of_value(key)[:24]}.json"

    def get(self, key: object) -> Any:
        """Return the stored value, or None if it is missing or damaged."""
        try:
            return json.loads(self._path(key).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):
            return None

    def put(self, key: object, value: object) -> None:
        """Store a value as JSON, in one atomic write."""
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
