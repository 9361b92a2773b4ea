"""Decide whether a stored result answers a command. This needs no torch and no network."""

from pathlib import Path

from runner.config.settings import Settings
from runner.runs import artifacts, digests, own_writing, result_file
from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory
from runner.runs.inputs.tracker import stored_record
from runner.runs.result import FailedExport, FileFigures, Result, UnmeasuredFile


def finished_result(settings: Settings, run: RunDirectory) -> Result | None:
    """Return the run's result, if it is made from these settings and inputs, and has its files."""
    if settings.fresh:
        return None
    state = run.state()
    result = result_file.finished(run.result)
    if state is None or result is None or run.rewind_is_due(settings.resume):
        return None
    if state.rewind and not state.rewind["moved"]:
        return None
    if fp.differences(state.identity, fp.identity(settings)):
        return None
    if changed_inputs(settings, run) or _damaged_files(run, result):
        return None
    return result


def changed_inputs(settings: Settings, run: RunDirectory) -> list[str]:
    """Say which of the run's recorded inputs have changed."""
    stored = stored_record(run, settings)
    if stored is None:
        return []
    return stored.whole().changes()


def changed_named_files(
    settings: Settings, run: RunDirectory, snapshot: digests.Snapshot
) -> list[str]:
    """Say which files that the config names have changed. They are not in the record."""
    state = run.state()
    identity = fp.identity(settings, snapshot)
    if state is None or state.is_of(identity):
        return []
    if own_writing.explains(run.path, state.identity, settings, snapshot):
        return []
    return fp.described(fp.changed_contents(state.identity, identity))


def damage(run: RunDirectory) -> list[str]:
    """Say what is wrong with the result of a run that was finished, or with its files."""
    try:
        outcome = result_file.read(run.result, complete=True)
    except FileNotFoundError:
        return []
    except ValueError as error:
        return [f"{run.result.name} is damaged ({error})"]
    if isinstance(outcome, Result):
        return _damaged_files(run, outcome)
    return []


def _damaged_files(run: RunDirectory, result: Result) -> list[str]:
    found = []
    if not run.packed_is_whole():
        found.append(f"{run.packed.name} is damaged or missing")
    for name, entry in result.exports.items():
        if isinstance(entry, FailedExport):
            # The first release did not mark these, but kept the system's message.
            if entry.transient or entry.error.startswith("[Errno "):
                found.append(f"the {name} export failed for a cause that may have passed")
        elif not _is_whole(run.path, entry):
            found.append(f"{entry.file} is damaged or missing")
    return found


def _is_whole(folder: Path, entry: FileFigures | UnmeasuredFile) -> bool:
    """Whether this is the file that was measured. The first release stored only its size."""
    try:
        if entry.sha256 is None:
            return artifacts.size(folder, entry.file, entry.parts) == entry.bytes
        return artifacts.digest(folder, entry.file, entry.parts) == entry.sha256
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False
