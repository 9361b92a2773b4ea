"""Run a GGUF file in the llama.cpp that is installed, through `worker.py`."""

import json
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from runner.plugin_api import Inputs, UserError, add_time, tensors, untimed

_PROGRAMS = ("llama-perplexity", "llama-cli", "llama-server")
_LIBRARIES = ("libllama.so", "libllama.dylib")
_LOG_LINES = 3


def find_library() -> Path | None:
    """Look beside llama.cpp's programs on the PATH, and in the `lib` folder next to theirs."""
    for program in filter(None, map(shutil.which, _PROGRAMS)):
        folder = Path(program).resolve().parent
        for place in (folder, folder.parent / "lib"):
            for name in _LIBRARIES:
                if (place / name).exists():
                    return place / name
    return None


class LlamaSession:
    """Answers batches, and generates. Both use one cache, so a batch ends any text.

    Attributes:
        features: the instruction sets that the library was built for, in its own words.
    """

    def __init__(self, library: Path, file: Path, threads: int) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        worker = Path(__file__).with_name("worker.py")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", worker, library, file, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self.close = weakref.finalize(self, _end, self._process, self._log)
        greeting, _ = self._reply()
        self._vocabulary: int = greeting["vocabulary"]
        self.features: str = greeting["features"]

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        # Padding follows a text, so no real token attends to it.
        token_ids = inputs["input_ids"] if isinstance(inputs, Mapping) else tensors(inputs)[0]
        rows = [self._logits(row, 0, every=True) for row in token_ids.tolist()]
        with untimed():
            return [torch.stack(rows)]

    def decode(self, tokens: Sequence[int], position: int) -> Tensor:
        return self._logits(tokens, position, every=False)[0]

    def _logits(self, tokens: Sequence[int], position: int, *, every: bool) -> Tensor:
        """Only llama.cpp's own time counts in a race, and not that of the pipe."""
        assert self._process.stdin is not None
        request = {"tokens": list(tokens), "position": position, "every": every}
        with untimed():
            with suppress(BrokenPipeError):  # The reply says why.
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
            reply, data = self._reply()
        add_time(reply["wall"], reply["cpu"])
        return torch.frombuffer(data, dtype=torch.float32).view(-1, self._vocabulary)

    def _reply(self) -> tuple[dict[str, Any], bytearray]:
        output: Any = self._process.stdout
        line = output.readline()
        if line:
            reply = json.loads(line)
            data = bytearray(reply["bytes"])
            if output.readinto(data) == len(data):
                return reply, data
        code = self._process.wait()
        self._log.seek(0)
        last = " ".join(self._log.read().decode(errors="replace").splitlines()[-_LOG_LINES:])
        raise UserError(
            f"llama.cpp ended with code {code}: {last.rstrip('.')}. It must be a release of June "
            "2025 or later. To write the file without running it, take llama.cpp off the PATH."
        )


def _end(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process, log:
        pass  # Leaving closes the pipes and the log, and waits for the process.
