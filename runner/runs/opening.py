"""Make a directory that of a run, and leave in it only the work that the run may reuse."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.config.settings import Node, Settings
from runner.runs import digests, outdated, own_writing
from runner.runs import fingerprint as fp
from runner.runs.directory import RunDirectory
from runner.runs.inputs import record
from runner.runs.inputs.record import InputRecord
from runner.runs.inputs.tracker import InputTracker, stored_record
from runner.runs.locating import forwarding_file, namesakes
from runner.system import file_watch
from runner.system.atomic import write_text

log = logging.getLogger(__name__)


@contextmanager
def opened(
    run: RunDirectory, config: Node, inputs: InputTracker, snapshot: digests.Snapshot
) -> Iterator[None]:
    """Claim the directory, check its work against today's inputs, and record the block's.

    The directory must be locked, and the data loaded.
    """
    with file_watch.paused():
        if inputs.has_begun(run):
            run.claim(inputs.identity, config)
        else:
            _begin(run, config, inputs, snapshot)
    try:
        with inputs.recording(snapshot):
            yield
    finally:
        _follow_own_writing(run, inputs, snapshot)


def _begin(
    run: RunDirectory, config: Node, inputs: InputTracker, snapshot: digests.Snapshot
) -> None:
    settings = inputs.settings

    # 1. Loading the data may have filled a folder that the config names, also through `wget`.
    named_by = fp.identity(settings, snapshot)
    _follow_killed_run(run, settings, snapshot)
    written = inputs.written()
    snapshot.take_in(lambda file, is_new: is_new or file in written)
    identity = fp.identity(settings, snapshot)
    _follow_killed_run(run, settings, snapshot)

    # 2. Claim the directory.
    if settings.fresh and not inputs.has_worked_in(run):
        outdated.start_fresh(run, identity)
        run.save_config(config)
    state = run.state()
    if state is None:
        _say_why_new(settings, identity)
    elif state.is_of(identity):
        # The user may have removed a cache that the run wrote beside its data.
        _forward(run, settings, state.identity, identity)
    elif state.is_of(named_by):
        # The run has downloaded its data again, and got other data.
        changes = fp.described(fp.differences(state.identity, identity))
        outdated.start_again(run, stored_record(run, settings), changes)
    run.claim(identity, config)
    _forward(run, settings, named_by, identity)

    # 3. Check its work. A run of the first release has no record, and is trusted.
    stored = stored_record(run, settings) or InputRecord()
    inputs.begin(run, identity, outdated.keep_valid_work(run, stored, inputs))


def _follow_killed_run(run: RunDirectory, settings: Settings, snapshot: digests.Snapshot) -> None:
    """Do for a killed run what `_follow_own_writing` does for any other."""
    state = run.state(strict=False)
    if state and own_writing.explains(run.path, state.identity, settings, snapshot):
        _forward(run, settings, state.identity, fp.identity(settings, snapshot))


def _follow_own_writing(
    run: RunDirectory, inputs: InputTracker, snapshot: digests.Snapshot
) -> None:
    """Keep the run's directory if it has written, say, a cache into a folder of its data."""
    settings = inputs.settings
    written = inputs.written()
    elsewhere = [Path(file) for file in written if not file.startswith(str(run.path.absolute()))]
    named = [path.absolute() for path in fp.named_paths(settings)]
    if not any(file.is_relative_to(path) for file in elsewhere for path in named):
        return
    snapshot.take_in(lambda file, _: file in written)
    identity = fp.identity(settings, snapshot)
    _forward(run, settings, inputs.identity, identity)
    inputs.identity = identity


def _forward(run: RunDirectory, settings: Settings, old: fp.Identity, new: fp.Identity) -> None:
    """Let both identities lead to this directory."""
    state = run.state()
    if state is None or not fp.differences(old, new):
        return
    if not settings.run:
        write_text(forwarding_file(settings, new), run.path.name)
    run.update(identity=new, earlier=sorted({*state.earlier, fp.fingerprint(old)}))


def _say_why_new(settings: Settings, identity: fp.Identity) -> None:
    """If the same command has an earlier run, name the files or the code that differ from its."""
    command = fp.without_digests(identity)
    if settings.run or command == identity:
        return
    earlier = {
        path: state.identity
        for path, state in namesakes(settings)
        if fp.without_digests(state.identity) == command
    }
    if earlier:
        newest = max(earlier, key=lambda path: path.stat().st_mtime_ns)
        changes = record.summary(fp.described(fp.differences(earlier[newest], identity)))
        log.info("This is a new run. Since %s, %s.", newest, changes)
