"""Decide which of the accesses that were watched are inputs, and add those to a record."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

import attrs

from runner.runs import digests
from runner.runs.inputs import code, files, hub
from runner.runs.inputs.files import Absence, FileState, Listing
from runner.runs.inputs.record import PARTS, InputRecord, Inputs, Part
from runner.system.audit_events import Kind
from runner.system.file_watch import Access, Accesses, stamp_of
from runner.system.installed import is_installed


@attrs.frozen
class Scope:
    """Says what is no input of a run.

    Attributes:
        outputs: the run's directory and `output_root`. What appears in them changes no listing.
        skipped: prefixes of the run's own files, and of caches.
        named: the files and folders whose content is in the fingerprint already.
    """

    outputs: tuple[str, ...]
    skipped: tuple[str, ...]
    named: tuple[str, ...]

    @classmethod
    def of(cls, run: Path, output_root: Path, named: list[Path]) -> Self:
        directory = _absolute(run)
        root = _absolute(output_root)
        skipped = [directory + os.sep, f"{root}{os.sep}."]
        caches = [f"{Path.home()}{os.sep}.", f"{tempfile.gettempdir()}{os.sep}torchinductor_"]
        for variable in ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"):
            if os.environ.get(variable):
                caches.append(_absolute(Path(os.environ[variable])) + os.sep)
        # A project may itself lie in a hidden folder.
        skipped += [cache for cache in caches if not f"{Path.cwd()}{os.sep}".startswith(cache)]
        return cls((directory, root), tuple(skipped), tuple(map(_absolute, named)))

    def counts(self, path: str) -> bool:
        """Whether a path needs an entry of its own in the record."""
        return self.is_users(path) and not self.is_named(path)

    def is_users(self, path: str) -> bool:
        if path.startswith(self.skipped) or hub.is_cached(path):
            return False
        return not (is_installed(path) or code.is_ours(path))

    def is_named(self, path: str) -> bool:
        for named in self.named:
            if path == named:
                return True
            if path.startswith(named + os.sep):
                parts = path.removeprefix(named + os.sep).split(os.sep)  # noqa: PTH206
                if all(map(digests.is_content, parts)):
                    return True
        return False


def paths_of(accesses: Accesses, *kinds: Kind) -> set[str]:
    return {path for kind, path in accesses if kind in kinds}


def add_accesses(record: InputRecord, part: Part, accesses: Accesses, scope: Scope) -> None:
    """Add to one part the files, listings, absences and hub commits that the record lacks."""
    written = paths_of(accesses, "write", "create")
    created = paths_of(accesses, "create")
    for inputs in map(record.part, PARTS):
        _leave_out_own_files(inputs, written, created)

    inputs = record.part(part)
    # What only the compression has read so far may come to decide a longer training.
    known = record.float_model if part == "float_model" else record.whole()
    to_hash = {path: accesses["read", path] for path in paths_of(accesses, "read")}
    for pattern in paths_of(accesses, "list") - known.listings.keys():
        if scope.counts(pattern):
            own = _own_matches(pattern, created) | files.names_inside(pattern, scope.outputs)
            names = files.matches(pattern, own)
            relative = accesses["list", pattern].relative
            temporary = files.is_temporary(pattern) and not relative
            inputs.listings[pattern] = Listing(
                digests.of_value(names), sorted(own), temporary, relative
            )
            # A reader in C may open them unseen. But a project's own folder has logs and notes.
            if pattern != str(Path.cwd() / "*"):
                for name in names:
                    to_hash.setdefault(files.folder_of(pattern) + name, Access(relative=relative))

    for path in sorted(to_hash.keys() - written - known.files.keys()):
        if scope.counts(path):
            add_file(inputs, path, to_hash[path])
    for path in sorted(paths_of(accesses, "miss") - written - known.absent.keys()):
        # One that is there by now was made by the run, perhaps through another program.
        if scope.counts(path) and not files.absence_change(path):
            inputs.absent[path] = Absence(accesses["miss", path].relative)
    commits = hub.commits_used(paths_of(accesses, "read", "write", "create"))
    inputs.add(Inputs(commits=[used for used in commits if used not in known.commits]))


def add_file(inputs: Inputs, path: str, first_read: Access) -> None:
    """Hash a file. One that is gone was a temporary file, and a device or a pipe has no content."""
    if path in inputs.files or not Path(path).is_file():
        return
    with suppress(OSError):
        state = files.file_state(path, relative=first_read.relative)
        was_written = first_read.stamp not in (None, stamp_of(path))
        if was_written and first_read.sha256 != state.sha256:
            state = FileState(files.UNKNOWN, relative=first_read.relative)
        inputs.files[path] = state


def _leave_out_own_files(inputs: Inputs, written: set[str], created: set[str]) -> None:
    """Keep the run's own writing from looking like a change of its inputs."""
    for path in written & inputs.files.keys():
        del inputs.files[path]
    for path in written & inputs.absent.keys():
        del inputs.absent[path]
    for pattern, listing in inputs.listings.items():
        own = {*listing.own, *_own_matches(pattern, created)}
        inputs.listings[pattern] = attrs.evolve(listing, own=sorted(own))


def _own_matches(pattern: str, created: set[str]) -> set[str]:
    names = files.names_inside(pattern, created)
    if not names:
        return names
    return names.intersection(files.matches(pattern))


def _absolute(path: Path) -> str:
    return os.path.normpath(path.absolute())
