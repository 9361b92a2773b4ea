"""Keep a run's record of its inputs up to date while the run works."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs

from runner import registry
from runner.config.settings import Settings
from runner.runs import digests, own_writing
from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory
from runner.runs.inputs import code, hub, record
from runner.runs.inputs.accesses import Scope, add_accesses, add_file, paths_of
from runner.runs.inputs.record import PARTS, BatchDigest, InputRecord, Inputs, Part
from runner.system import file_watch
from runner.system.file_watch import Access, Accesses, Stamp

BatchDigests = dict[str, BatchDigest]

_MADE_WITH = ("shrink-runner", "torch", "lightning", "transformers", "onnxruntime")
# While this file is in a run's directory, inputs.json has all that its checkpoints were made from.
_COVERED = ".checkpoints-recorded"
_current: ContextVar["InputTracker"] = ContextVar("tracker")


def current() -> "InputTracker":
    """Return the tracker of the run that is being worked on."""
    return _current.get()


@contextmanager
def checkpointing() -> Iterator[None]:
    """Save the record after the block's checkpoint. A DDP rank has only the journal."""
    inputs = _current.get(None)
    with inputs.checkpointing() if inputs else nullcontext():
        yield


def stored_record(run: RunDirectory, settings: Settings) -> InputRecord | None:
    """Read a run's record, and add what its journals hold. The first release kept none."""
    stored = record.read(run.inputs)
    if stored is None:
        return None
    for part in PARTS:
        accesses, _ = file_watch.read_journal(run.journal(part))
        if part == "float_model" and (run.path / _COVERED).exists():
            # What was read after the last checkpoint has shaped nothing that is kept.
            accesses = {key: at for key, at in accesses.items() if key[0] in ("write", "create")}
        if not accesses:
            continue
        with file_watch.paused():
            scope = _scope(run, settings)
            add_accesses(stored, part, accesses, scope)
            for path in paths_of(accesses, "import") - stored.whole().files.keys():
                if scope.counts(path):
                    add_file(stored.part(part), path, accesses["import", path])
    return stored


class InputTracker:
    """Watches all that one `Runner` does. From `begin` on, it writes to the run's directory.

    Attributes:
        identity: of the run that has begun.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.identity: fp.Identity = {}
        self._watch = file_watch.FileWatch()
        self._record = InputRecord()
        self._run: RunDirectory | None = None
        self._part: Part = "float_model"
        self._directories: set[Path] = set()
        self._saved: file_watch.Stamp = None
        self._saved_reads = 0
        self._is_recording = False
        self._named_at_start: dict[str, Stamp] = {}
        self._noted_files: set[str] | None = None
        self._batches: BatchDigests = {}
        self._digest_batches: Callable[[], BatchDigests] = dict

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        search_path = list(sys.path)
        try:
            with (
                tempfile.TemporaryDirectory(prefix="shrink-runner-") as folder,
                self._watch.active(Path(folder, "journal")),
            ):
                yield
        finally:
            digests.leave_out_additions_to(search_path)
            _current.reset(token)

    def take_batches(self, digest_batches: Callable[[], BatchDigests]) -> None:
        """Digest real batches, unless that has been done. This loads the data."""
        if not self._batches:
            self._digest_batches = digest_batches
            self._batches = digest_batches()

    def written(self) -> set[str]:
        return paths_of(self._watch.accesses(), "write", "create")

    def changes(self, inputs: Inputs) -> list[str]:
        """Say what of the `inputs` of some earlier work is not the same for this run."""
        with file_watch.paused():
            loaded = hub.commits_used(paths_of(self._watch.accesses(), "read"))
        changes = inputs.changes(loaded)
        for split, batch in self._batches.items():
            if batch.is_like(inputs.batches.get(split, batch)):
                continue
            # A batch that is another each time, whatever the seed, shows nothing.
            if batch.is_like(self._digest_batches()[split]):
                changes.append(f"the first {split} batch changed")
        return changes

    def begin(self, run: RunDirectory, identity: fp.Identity, kept: InputRecord) -> None:
        """Start the record of `run`. `kept` are the inputs of the work that it holds."""
        self.identity = identity
        self._run = run
        self._directories.add(run.path)
        self._part = "float_model"
        self._record = InputRecord(kept.float_model, kept.compression, made_with=_versions())
        for split, batch in self._batches.items():
            part: Part = "compression" if split == "test" else "float_model"
            self._record.part(part).batches[split] = batch

    def has_worked_in(self, run: RunDirectory) -> bool:
        return run.path in self._directories

    def has_begun(self, run: RunDirectory) -> bool:
        """Whether the record in `run` is the one that this tracker wrote last."""
        return self._run is run and file_watch.stamp_of(str(run.inputs)) == self._saved

    @contextmanager
    def recording(self, snapshot: digests.Snapshot) -> Iterator[None]:
        """Save the record before and after the block. In between, a journal outlasts a kill."""
        assert self._run is not None
        self._named_at_start = fp.named_files(self.settings, snapshot)
        self._noted_files = None
        (self._run.path / _COVERED).unlink(missing_ok=True)
        self._save()
        for part in PARTS:
            self._run.journal(part).unlink(missing_ok=True)
        self._watch.move_to(self._run.journal(self._part))
        self._is_recording = True
        try:
            yield
        except BaseException:
            # A full disk must not hide the cause. The journal stays in any case.
            with suppress(OSError):
                self._save()
            raise
        finally:
            self._is_recording = False
        self._save()
        self._run.journal(self._part).unlink(missing_ok=True)
        for name in (_COVERED, own_writing.NOTE):
            (self._run.path / name).unlink(missing_ok=True)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """Hash what is new since the last checkpoint, so that a copy of it passes after a kill."""
        if self._run is None or not self._is_recording:
            yield
            return
        covered = self._run.path / _COVERED
        covered.unlink(missing_ok=True)
        yield
        if self.reads() == self._saved_reads:
            self._note_own_writing()
        else:
            self._save()
        covered.touch()

    def enter(self, part: Part) -> None:
        """Count what is first used from here on toward `part`."""
        if self._run is not None and part != self._part:
            self._save()
            self._watch.move_to(self._run.journal(part))
            self._run.journal(self._part).unlink(missing_ok=True)
        self._part = part

    def inherit(self, inputs: Inputs) -> None:
        """Add the inputs of work that the run takes over instead of doing it."""
        if self._part == "compression":
            inputs = inputs.without(self._record.float_model)
        self._record.part(self._part).add(inputs)
        self._save()

    def reads(self) -> int:
        """Count what was read and listed. While this stays the same, so does the record."""
        return len(paths_of(self._watch.accesses(), "read", "import", "list", "miss"))

    def fresh_start(self) -> str | None:
        """Return the mark of `fresh=true`, if the run's work began with that."""
        assert self._run is not None
        state = self._run.state()
        return state.fresh if state else None

    def so_far(self) -> InputRecord:
        """Return the record, with all that was used until now."""
        assert self._run is not None
        accesses = self._watch.accesses()
        with file_watch.paused():
            scope = _scope(self._run, self.settings)
            add_accesses(self._record, self._part, accesses, scope)
            self._add_code(accesses, scope)
        return self._record

    def _save(self) -> None:
        assert self._run is not None
        self._saved_reads = self.reads()
        record.write(self._run.inputs, self.so_far())
        self._saved = file_watch.stamp_of(str(self._run.inputs))
        self._note_own_writing()

    def _note_own_writing(self) -> None:
        assert self._run is not None
        scope = _scope(self._run, self.settings)
        written = set(filter(scope.is_named, self.written()))
        own = own_writing.changed_by_run(self._named_at_start, written)
        if own != self._noted_files:
            own_writing.write_note(self._run.path, self._named_at_start, own)
            self._noted_files = own

    def _add_code(self, accesses: Accesses, scope: Scope) -> None:
        """Add the user's modules and their libraries, each to the part that it can change."""
        names = _names_by_role(self.settings)
        registries = (registry.methods, registry.kernels, registry.objectives)
        methods = [name for group in registries for name in group.loaded_modules()]
        later = code.reached_from(methods, also_installed=True)
        measuring = code.reached_from(names["compression"])
        later.files.update(measuring.files)
        later.libraries.update(measuring.libraries)
        observers = code.reached_from(names["neutral"])

        # A plugin or a dynamic import that serves none of those may have shaped the float model.
        plugins = set(self.settings.plugins) - set(code.modules_in(later.files))
        imported = {path for path in paths_of(accesses, "import") if scope.is_users(path)}
        imported -= later.files | observers.files | self.written()
        if self._part == "compression":
            later.files.update(imported - self._record.float_model.files.keys())
            imported &= self._record.float_model.files.keys()
        roots = [*names["float_model"], *plugins, *code.modules_in(imported)]
        training = code.reached_from(roots, imported)

        for part, found in zip(PARTS, (training, later), strict=True):
            inputs = self._record.part(part)
            inputs.libraries = found.libraries | inputs.libraries
            for path in sorted(found.files):
                add_file(inputs, path, accesses.get(("import", path), Access()))


def _names_by_role(settings: Settings) -> dict[str, list[str]]:
    """Collect the config's dotted names, such as `_target_`s, by what their keys can change."""
    values: dict[str, Any] = dict(fp.flatten(attrs.asdict(settings, recurse=False)))
    deciding = fp.without(values, fp.neutral_keys(settings))
    training = fp.of_training(deciding)
    names: dict[str, list[str]] = {"float_model": [], "compression": [], "neutral": []}
    for key, value in values.items():
        if not isinstance(value, str) or key.startswith("plugins.") or not _is_code(value):
            continue
        if key in training:
            names["float_model"].append(value)
        elif key in deciding:
            names["compression"].append(value)
        else:
            names["neutral"].append(value)
    return names


def _is_code(name: str) -> bool:
    """Whether a value may name code. Our own configs name classes of torch and Lightning."""
    package, dot, _ = name.partition(".")
    return bool(dot) and package not in (*digests.OURS, "hydra")


def _scope(run: RunDirectory, settings: Settings) -> Scope:
    return Scope.of(run.path, Path(settings.output_root), fp.named_paths(settings))


def _versions() -> dict[str, str]:
    versions = {}
    for name in _MADE_WITH:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
