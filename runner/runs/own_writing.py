"""Recognize a killed run that wrote, say, a log into a folder that its config names.

Such writing changes the command's identity. A run that ends in order follows that change itself;
for a killed one, a note in its directory and its journals show that nothing else has changed.
"""

from pathlib import Path

from runner.config.settings import Settings
from runner.runs import digests, json_files
from runner.runs import fingerprint as fp
from runner.system import file_watch
from runner.system.file_watch import Stamp

NOTE = ".own-writing.json"


def changed_by_run(at_start: dict[str, Stamp], written: set[str]) -> set[str]:
    """Leave out what was written only before the work began: a download is an input."""
    return {file for file in written if file_watch.stamp_of(file) != at_start.get(file)}


def write_note(directory: Path, at_start: dict[str, Stamp], own: set[str]) -> None:
    """Store which files are the run's own, and a digest of the other named files' stamps."""
    others = {file: stamp for file, stamp in at_start.items() if file not in own}
    with file_watch.paused():
        json_files.write(directory / NOTE, {"own": sorted(own), "others": digests.of_value(others)})


def explains(
    directory: Path, old: fp.Identity, settings: Settings, snapshot: digests.Snapshot
) -> bool:
    """Whether `settings` differ from the run's identity, `old`, only by files that it wrote."""
    try:
        note = json_files.read(directory / NOTE)
        own = set(note["own"])
        others = note["others"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    new = fp.identity(settings, snapshot)
    changed = fp.changed_contents(old, new)
    if not changed or changed != fp.differences(old, new):
        return False

    # Undo what the run wrote after its last note.
    stamps = fp.named_files(settings, snapshot)
    for journal in directory.glob(".journal.*"):
        accesses, _ = file_watch.read_journal(journal)
        for (kind, file), access in accesses.items():
            if kind == "create":
                own.add(file)
            elif kind == "write" and file in stamps:
                stamps[file] = access.stamp
    before = {file: stamp for file, stamp in stamps.items() if file not in own}
    return bool(digests.of_value(before) == others)
