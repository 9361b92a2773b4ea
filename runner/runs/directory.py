"""Lock a run directory, and keep the record of what it holds."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import instance_of, optional
from omegaconf import OmegaConf

from runner.config.settings import PATH_KEYS, Node, ResumeSettings, lookup
from runner.errors import UserError
from runner.runs import digests, result_file
from runner.runs import fingerprint as fp
from runner.runs.result import Failure
from runner.system import locks
from runner.system.atomic import PARTIAL, remove, write_text

log = logging.getLogger(__name__)
FORMAT = 1
# The first line of a README.md that a run has written.
README_MARK = "<!-- Written by Shrink Runner, which replaces it while this line is here. -->"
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
        earlier: fingerprints that it had before it wrote into a folder that its config names.
        fresh: a random mark, if its work began with `fresh=true`. It takes nothing from others.
        exported: the files and folders that exporters have written, besides `model.*`.
    """

    format: int = FORMAT
    identity: fp.Identity
    shareable: bool = True
    rewind: dict[str, Any] | None = attrs.field(default=None, validator=optional(instance_of(dict)))
    packed: str | None = None
    packed_notes: list[str] = attrs.field(factory=list, validator=instance_of(list))
    earlier: list[str] = attrs.field(factory=list, validator=instance_of(list))
    fresh: str | None = None
    exported: list[str] = attrs.field(factory=list, validator=instance_of(list))

    def is_of(self, identity: fp.Identity) -> bool:
        if fp.fingerprint(identity) in self.earlier:
            return True
        return not fp.differences(self.identity, identity)


class RunDirectory:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoints = path / "checkpoints"
        self.finetune = path / "finetune"
        self.blocks = path / ".blocks"
        self.metrics = path / "metrics.csv"
        self.packed = path / "model.safetensors"
        self.model_info = path / "model_info.json"
        self.model_files = path / "model_files"
        self.data_files = path / "data_files"
        self.readme = path / "README.md"
        self.search = path / "optimization"
        self.result = path / "result.json"
        self.inputs = path / "inputs.json"
        self.trackers = path / "trackers.json"
        self.state_file = path / "run.json"

    def journal(self, part: str) -> Path:
        """Return the file that lists what was read since `inputs` was written."""
        return self.path / f".journal.{part}"

    def has_own_readme(self) -> bool:
        """Whether a run wrote README.md. A folder that the user chose may have one of theirs."""
        return self.readme.is_file() and self.readme.read_bytes().startswith(README_MARK.encode())

    def is_read_only(self) -> bool:
        return self.path.is_dir() and not os.access(self.path, os.W_OK)

    def state(self, *, strict: bool = True) -> RunState | None:
        try:
            content = json.loads(self.state_file.read_text(encoding="utf-8"))
            if content["format"] > FORMAT:
                raise ValueError("it is from a newer release")
            if not isinstance(content["identity"], dict):
                raise ValueError("its identity is no mapping")
            return RunState(**content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, KeyError) as error:
            if not strict:
                return None
            raise UserError(
                f"{self.state_file} can't be read: {error.args[0]}. "
                "Move the run directory away, or repeat its command with fresh=true."
            ) from error

    def ours_or_free(self) -> Path:
        """Refuse a folder of the user's that has files which a run would replace or move."""
        taken = [*self._made_by_stages(), self.config, self.metrics, self.checkpoints]
        with suppress(OSError, ValueError):
            if isinstance(result_file.read(self.result), Failure):
                taken.remove(self.result)
        names = [path.name for path in taken if path.exists()]
        if names and not self.state_file.exists():
            raise UserError(
                f'"{self.path}" is no run directory, and holds {", ".join(names)}, which a run '
                "would replace. Choose a folder of its own."
            )
        return self.path

    def update(self, **changes: Any) -> None:
        state = self.state()
        if state is None:
            self.save_state(RunState(**changes))
        else:
            self.save_state(attrs.evolve(state, **changes))

    def save_state(self, state: RunState) -> None:
        write_text(self.state_file, json.dumps(attrs.asdict(state), indent=1))

    def packed_is_whole(self) -> bool:
        """Whether model.safetensors is the file that the optimize stage wrote."""
        state = self.state()
        return bool(state and self.packed.exists() and state.packed == digests.of_file(self.packed))

    def training_of(self, identity: fp.Identity) -> fp.Identity:
        """Return the part of `identity` that must be equal for this run's checkpoints to serve."""
        if self.inputs.exists():
            return fp.of_recorded_training(identity)
        return fp.of_training(identity)

    def rewinds(self) -> int:
        state = self.state()
        if state and state.rewind:
            return int(state.rewind["count"])
        return 0

    def rewind_is_due(self, resume: ResumeSettings) -> bool:
        state = self.state()
        if state and state.rewind and state.rewind["options"] == resume.rewind:
            return False
        return resume.rewind is not None

    @contextmanager
    def locked(self, *, wait: bool = False) -> Iterator[None]:
        """Hold the directory, and clear away what a killed process left half-written.

        A read-only directory is not locked, because this process can spoil nothing in it.
        """
        key = (os.getpid(), threading.get_ident(), self.path.resolve())
        if key in _held or self.is_read_only():
            yield
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"{self.path} holds no run, and can't be made: {error.strerror}. "
                "Check the command, or choose another output_root."
            ) from error
        refusal = f"{self.path} is in use by another process. Wait for it, or set another name."
        holder = f"the process that uses {self.path}"
        with locks.held(self.path / ".lock", holder, refusal=None if wait else refusal):
            of_recipes = self.finetune.glob("[!.]*/")
            for folder in (self.path, self.checkpoints, self.finetune, *of_recipes, self.blocks):
                for leftover in folder.glob(f".*{PARTIAL}"):
                    remove(leftover)
            for leftover in self.path.glob(".ranks*"):
                shutil.rmtree(leftover, ignore_errors=True)
            _held.add(key)
            try:
                yield
            finally:
                _held.remove(key)

    def claim(self, identity: fp.Identity, config: Node) -> None:
        """Make this the directory of `identity`, unless that would spoil what it holds."""
        state = self.state()
        if state and not fp.differences(state.identity, identity):
            self.repair_config(config)
            return
        shareable = True
        packed = None
        if state and (self.packed.exists() or any(self.checkpoints.glob("*.ckpt"))):
            longer = self._check_continuation(state.identity, identity)
            shareable = state.shareable and not longer
            outdated = [*self.products(), self.trackers]
            if not fp.differences(fp.of_packing(state.identity), fp.of_packing(identity)):
                packed = state.packed
                outdated = [path for path in outdated if path not in self._made_by_optimize()]
            self.archive(outdated, self.next_archive())
        if state is None:
            self.update(identity=identity)
        self.save_config(config)
        self.update(identity=identity, shareable=shareable, packed=packed, earlier=[])

    def save_config(self, config: Node) -> None:
        """Write config.yaml so that it repeats the run from any folder, and never archives it."""
        saved = OmegaConf.create(config)
        for key in PATH_KEYS:
            path = lookup(config, key)
            if path is not None:
                OmegaConf.update(saved, key, str(Path(str(path)).absolute()))
        saved.run = None
        saved.fresh = False
        write_text(self.config, OmegaConf.to_yaml(saved))

    def repair_config(self, config: Node) -> None:
        if not (self.config.exists() and self.config.read_bytes().strip()):
            log.warning("%s was empty or missing. It is written again.", self.config)
            self.save_config(config)

    def _check_continuation(self, old: fp.Identity, new: fp.Identity) -> bool:
        """Whether the training becomes longer. Any other change of it is refused."""
        changed = fp.differences(self.training_of(old), self.training_of(new))
        limit = "trainer.max_epochs"
        is_longer = changed == [limit] and new.get(limit, -1) > old.get(limit, -1) >= 0
        if changed and not is_longer:
            lines = [f"  {key}: {old.get(key)} -> {new.get(key)}" for key in changed]
            raise UserError(
                f"{self.path} was trained with other settings:\n" + "\n".join(lines) + "\n"
                "Only a higher trainer.max_epochs continues a run. Choose another directory, "
                "or set fresh=true to archive this one's work."
            )
        return is_longer

    def products(self) -> list[Path]:
        """List all that was made from the trained float model. The result comes first."""
        answers = ("eval.json", "benchmark.json", "predictions.csv", "generated.csv")
        readme = [self.readme] if self.has_own_readme() else []
        return [*self._made_by_stages(), *readme, *(self.path / name for name in answers)]

    def _made_by_stages(self) -> list[Path]:
        state = self.state(strict=False)
        exported = [self.path / name for name in state.exported] if state else []
        models = [*self.path.glob("model.*"), *exported]
        return [self.result, *models, *self._made_by_optimize()[1:]]

    def _kept_for_loading(self) -> list[Path]:
        return [self.model_info, self.model_files, self.data_files]

    def _made_by_optimize(self) -> list[Path]:
        return [self.packed, *self._kept_for_loading(), self.finetune, self.blocks, self.search]

    def reserve_for_export(self, name: str) -> None:
        """Count a file or folder among the products. One that is not the run's is archived."""
        state = self.state()
        if name.startswith("model.") or (state and name in state.exported):
            return
        self.archive([self.path / name], self.next_archive())
        if state:
            self.update(exported=[*state.exported, name])

    def next_archive(self) -> Path:
        folders = (self.path / "archive" / str(number) for number in count(1))
        return next(folder for folder in folders if not folder.exists())

    def archive(self, paths: Iterable[Path], folder: Path) -> None:
        """Move files aside, with a copy of the config and the metrics that belong to them."""
        present = [path for path in paths if path.exists()]
        if not present:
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
