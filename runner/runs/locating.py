"""Find the directory of the run that a config describes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from runner.config.settings import Settings
from runner.runs import digests, own_writing
from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory, RunState


def directory_for(settings: Settings, identity: fp.Identity | None = None) -> Path:
    """Return the directory of the run that `settings` describe."""
    if settings.run:
        return RunDirectory(Path(settings.run)).ours_or_free()
    if settings.task == "report":
        return Path(settings.output_root)
    identity = identity or fp.identity(settings)
    exact = _named(settings, identity)
    if RunDirectory(exact).state(strict=settings.task not in ("train", "plan")):
        return exact
    snapshot = digests.snapshot()
    for other, state in namesakes(settings):
        if own_writing.explains(other, state.identity, settings, snapshot):
            return other
    if settings.task in ("train", "plan"):
        return exact
    # `task=benchmark benchmark.threads=2` means the same model, measured another way.
    loose = (*fp.MEASURING, "resume.load")
    for other, state in namesakes(settings):
        if fp.without(state.identity, loose) == fp.without(identity, loose):
            return other
    return exact


def namesakes(settings: Settings) -> Iterator[tuple[Path, RunState]]:
    """Yield the runs under `output_root` that have this config's `name`."""
    for path in sorted(Path(settings.output_root).glob(f"{_slug(settings)}-*")):
        state = RunDirectory(path).state(strict=False)
        if state:
            yield path, state


def forwarding_file(settings: Settings, identity: fp.Identity) -> Path:
    """Return the file that names the directory of a run whose own writing gave it `identity`."""
    return Path(settings.output_root, ".forwards", f"{_slug(settings)}-{fp.fingerprint(identity)}")


def _slug(settings: Settings) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", str(settings.name)).strip("._-")[:60] or "run"


def _named(settings: Settings, identity: fp.Identity) -> Path:
    with suppress(OSError, ValueError):
        name = forwarding_file(settings, identity).read_text(encoding="utf-8")
        path = Path(settings.output_root, name)
        state = RunDirectory(path).state(strict=False)
        if state and state.is_of(identity):
            return path

    # A run that was continued under another config keeps its folder; the old config gets a new one.
    for attempt in count():
        salted = {**identity, "attempt": attempt} if attempt else identity
        path = Path(settings.output_root, f"{_slug(settings)}-{fp.fingerprint(salted)}")
        state = RunDirectory(path).state(strict=False)
        if state is None or state.is_of(identity):
            break
    return path
