"""Run a file in ExecuTorch's own runtime."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime, Verification
from torch import Tensor

from runner.plugin_api import Inputs

from .batches import ProgramLayout

# A method of the file that returns its `ProgramLayout`, as JSON.
LAYOUT_METHOD = "layout"

_sessions: "weakref.WeakSet[ProgramSession]" = weakref.WeakSet()


class ProgramSession:
    """Runs `forward` on each sample of a batch in turn."""

    _program: Any
    _forward: Any

    def __init__(self, path: Path) -> None:
        self._content = path.read_bytes()
        self.load()
        (layout,) = self._program.load_method(LAYOUT_METHOD).execute([])
        self._layout = ProgramLayout.from_json(layout)
        _sessions.add(self)

    def load(self) -> None:
        with _log_into_errors():
            runtime = Runtime.get()
            self._program = runtime.load_program(self._content, verification=Verification.Minimal)
            self._forward = self._program.load_method("forward")

    def __call__(self, batch: Inputs) -> list[Tensor]:
        with _log_into_errors():
            answers = [self._forward.execute(sample) for sample in self._layout.split(batch)]
        return self._layout.join(answers)

    def bind(self, batch: Inputs) -> Callable[[], object]:
        samples = self._layout.split(batch)
        return lambda: [self._forward.execute(sample) for sample in samples]


def set_threads(threads: int) -> None:
    """Resize the process's one thread pool. Loaded programs point to the old one, and reload."""
    with _log_into_errors():
        if portable_lib._threadpool_get_thread_count() == threads:
            return
        portable_lib._unsafe_reset_threadpool(threads)
    for session in _sessions:
        session.load()


@contextmanager
def _log_into_errors() -> Iterator[None]:
    """Keep the runtime's log off the console. Its errors are numbers, and the log has the cause."""
    # Some calls log to Python's stderr, and others to the process's.
    with tempfile.TemporaryFile("a+", errors="replace") as captured, redirect_stderr(captured):
        stderr = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            captured.seek(0)
            lines = captured.read().splitlines()
            causes = [line.partition("] ")[2] for line in lines if "[cpuinfo" not in line]
            raise RuntimeError(" ".join([*causes[:3], str(error)])) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
