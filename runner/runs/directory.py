"""A run directory: its name, its lock, and its record of what it holds."""

import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import attrs
from omegaconf import OmegaConf

from runner.config.settings import PATH_KEYS, Node, ResumeSettings, Settings, lookup
from runner.errors import UserError
from runner.runs import digests, result_file
from runner.runs import fingerprint as fp
from runner.runs.result import Failure
from runner.system import locks
from runner.system.atomic import PARTIAL, write_text

log = logging.getLogger(__name__)
FORMAT = 1
_held: set[tuple[int, int, Path]] = set()


@attrs.define(kw_only=True)
class RunState:
    """The content of run.json.

    Attributes:
        identity: what the run is made from; see `fingerprint.identity`.
        shareable: its training is just what its identity gives: not rewound or made longer.
        rewind: the last rewind, kept so that it applies once.
        packed: the digest of model.safetensors, once the optimize stage has finished.
        packed_notes: what that stage has to tell the user about the file.
    """

    format: int = FORMAT
    identity: fp.Identity
    shareable: bool = True
    rewind: dict[str, Any] | None = None
    packed: str | None = None
    packed_notes: list[str] = attrs.field(factory=list)


def directory_for(settings: Settings) -> Path:
    """The directory of the run that `settings` describe."""
    if settings.run:
        return RunDirectory(Path(settings.run)).ours_or_free()
    if settings.task == "report":
        return Path(settings.output_root)
    identity = fp.identity(settings)
    exact = _named(settings, identity)
    if settings.task in ("train", "plan") or RunDirectory(exact).state():
        return exact
    # `task=benchmark benchmark.threads=2` means the same model, measured another way.
    loose = (*fp.MEASURING, "resume.load")
    for other in sorted(exact.parent.glob(f"{_slug(settings)}-*")):
        state = RunDirectory(other).state(strict=False)
        if state and fp.without(state.identity, loose) == fp.without(identity, loose):
            return other
    return exact


def _slug(settings: Settings) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", str(settings.name)).strip("._-")[:60] or "run"


def _named(settings: Settings, identity: fp.Identity) -> Path:
    # A run that was continued under another config keeps its folder; the old config gets a new one.
    for attempt in count():
        salted = {**identity, "attempt": attempt} if attempt else identity
        path = Path(settings.output_root, f"{_slug(settings)}-{fp.fingerprint(salted)}")
        state = RunDirectory(path).state(strict=False)
        if state is None or not fp.differences(state.identity, identity):
            break
    return path


class RunDirectory:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.finetune = path / "finetune"
        self.metrics = path / "metrics.csv"
        self.packed = path / "model.safetensors"
        self.search = path / "optimization"
        self.result = path / "result.json"
        self._state = path / "run.json"

    def state(self, *, strict: bool = True) -> RunState | None:
        try:
            content = json.loads(self._state.read_text(encoding="utf-8"))
            if content["format"] > FORMAT:
                raise ValueError("it is from a newer release")
            return RunState(**content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, KeyError) as error:
            if not strict:
                return None
            raise UserError(
                f"{self._state} can't be read: {error}. Move the run directory away to start anew."
            ) from error

    def ours_or_free(self) -> Path:
        """Refuse a folder of the user's that has files which a run would replace or move."""
        taken = [*self.products(), self.config, self.metrics, self.checkpoints]
        with suppress(OSError, ValueError):
            if isinstance(result_file.read(self.result), Failure):
                taken.remove(self.result)
        names = [path.name for path in taken if path.exists()]
        if names and not self._state.exists():
            raise UserError(
                f'"{self.path}" is no run directory, and holds {", ".join(names)}, which a run '
                "would replace. Choose a folder of its own."
            )
        return self.path

    def update(self, **changes: Any) -> None:
        state = self.state()
        state = attrs.evolve(state, **changes) if state else RunState(**changes)
        write_text(self._state, json.dumps(attrs.asdict(state), indent=1))

    def packed_is_whole(self) -> bool:
        """Whether model.safetensors is the file that the optimize stage wrote."""
        state = self.state()
        return bool(state and self.packed.exists() and state.packed == digests.of_file(self.packed))

    def rewinds(self) -> int:
        state = self.state()
        return int(state.rewind["count"]) if state and state.rewind else 0

    def rewind_is_due(self, resume: ResumeSettings) -> bool:
        state = self.state()
        last = state.rewind["options"] if state and state.rewind else None
        return resume.rewind not in (None, last)

    @contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """Hold the directory, and clear away what a killed process left half-written."""
        key = (os.getpid(), threading.get_ident(), self.path.resolve())
        if key in _held:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"{self.path} is in use by another process. Wait for it, or set another name."
        holder = f"the process that uses {self.path}"
        with locks.held(self.path / ".lock", holder, refusal=None if wait else refusal):
            for folder in (self.path, self.checkpoints, self.finetune):
                for leftover in folder.glob(f".*{PARTIAL}"):
                    leftover.unlink()
            for leftover in self.path.glob(".ranks*"):
                shutil.rmtree(leftover, ignore_errors=True)
            _held.add(key)
            try:
                yield
            finally:
                _held.remove(key)

    def claim(self, settings: Settings, config: Node) -> None:
        """Make this the directory of `settings`, unless that would spoil what it holds."""
        state, identity = self.state(), fp.identity(settings)
        if state and not fp.differences(state.identity, identity) and self.config.exists():
            return
        shareable = True
        if state and (self.packed.exists() or any(self.checkpoints.glob("*.ckpt"))):
            longer = self._check_continuation(state.identity, identity)
            shareable = state.shareable and not longer
            self.archive(self.products(), self.next_archive())
        saved = OmegaConf.create(config)
        for key in PATH_KEYS:
            if (path := lookup(config, key)) is not None:
                OmegaConf.update(saved, key, str(Path(str(path)).absolute()))
        saved.run = None
        if state is None:
            self.update(identity=identity)
        write_text(self.config, OmegaConf.to_yaml(saved))
        self.update(identity=identity, shareable=shareable, packed=None)

    def _check_continuation(self, old: fp.Identity, new: fp.Identity) -> bool:
        """Whether the training becomes longer. Any other change of it is refused."""
        changed = fp.differences(fp.of_training(old), fp.of_training(new))
        limit = "trainer.max_epochs"
        if changed and not (changed == [limit] and new.get(limit, -1) > old.get(limit, -1) >= 0):
            lines = [f"  {key}: {old.get(key)} -> {new.get(key)}" for key in changed]
            raise UserError(
                f"{self.path} was trained with other settings:\n" + "\n".join(lines) + "\n"
                "Only a higher trainer.max_epochs continues a run. Choose another directory."
            )
        return bool(changed)

    def products(self) -> list[Path]:
        """All that was made from the trained float model. The result comes first."""
        return [self.result, *self.path.glob("model.*"), self.finetune, self.search]

    def next_archive(self) -> Path:
        folders = (self.path / "archive" / str(number) for number in count(1))
        return next(folder for folder in folders if not folder.exists())

    def archive(self, paths: Iterable[Path], folder: Path) -> None:
        """Move files aside, with a copy of the config and the metrics that belong to them."""
        if not (present := [path for path in paths if path.exists()]):
            return
        folder.mkdir(parents=True, exist_ok=True)
        for record in (self.config, self.metrics):
            if record.exists() and not (folder / record.name).exists():
                shutil.copyfile(record, folder / record.name)
        for path in present:
            target = folder / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        log.info("Moved earlier results to %s", folder)
