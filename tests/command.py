"""The real command in a process of its own, forked from one that has done the slow imports."""

import contextlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.warm"])

# A run of about a second: no export, no kernels.
QUICK = (
    "model=mlp",
    "model.hidden=[32]",
    "trainer.max_epochs=2",
    "exporter=none",
    "runtime.mode=default",
)


# The same for the user's project: three epochs of 11 batches.
TOY = ("--config-dir", "my_conf", "experiment=toy")


def make_project(folder):
    """Fill `folder` with a user's models, data modules and `my_conf`."""
    source = Path(__file__).parent / "project"
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pyc*"))
    return Path(folder)


def _main(arguments, cwd, output, environment):
    from runner.cli import main

    os.chdir(cwd)
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["runner", *arguments]
    main()


@dataclass
class Ended:
    code: int
    output: str
    cwd: Path

    @property
    def directory(self):
        """The run directory whose files the command listed."""
        lines = [line for line in self.output.splitlines() if line.endswith("result.json")]
        assert lines, self.output
        return (self.cwd / lines[-1].strip()).parent

    @property
    def result(self):
        return json.loads((self.directory / "result.json").read_text())

    @property
    def packed(self):
        return (self.directory / "model.safetensors").read_bytes()


class Running:
    def __init__(self, cwd, *arguments, environment=None):
        self._cwd = Path(cwd)
        self._file = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        words = [str(argument) for argument in arguments]
        self._process = _forks.Process(
            target=_main, args=(words, cwd, self._file.name, environment or {})
        )
        # The server finds `tests.warm` in its working directory, and says nothing if it doesn't.
        with contextlib.chdir(Path(__file__).parents[1]):
            forkserver.ensure_running()
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._file.name).read_text(errors="replace")

    def alive(self):
        return self._process.is_alive()

    def wait_for(self, condition, seconds=180):
        """`condition` is text to appear in the output, or a function."""
        met = condition if callable(condition) else lambda: condition in self.output
        deadline = time.monotonic() + seconds
        while not met():
            assert (self.alive() or met()) and time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def wait(self, seconds=900):
        self._process.join(seconds)
        if self.alive():
            self._process.kill()
            raise AssertionError(f"The command did not end:\n{self.output}")
        ended = Ended(self._process.exitcode, self.output, self._cwd)
        self._file.close()
        return ended


def run(cwd, *arguments, code=0, environment=None):
    """Run `runner ARGUMENTS` in `cwd`. `code` is the exit code to expect; None for any."""
    ended = Running(cwd, *arguments, environment=environment).wait()
    assert code is None or ended.code == code, f"exit {ended.code}\n{ended.output}"
    return ended
