"""`loops` runs a test once on each way in which the coder's inner loops can be run."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from runner.compression.format import ans_native

BUILDS = {
    "sanitized": (["gcc", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []),
    "arm": (["aarch64-linux-gnu-gcc", "-O2", "-static"], ["qemu-aarch64"]),
}


class Driver:
    """A process of ans_driver.c, with the two functions of `ans_native`."""

    def __init__(self, build, folder):
        compiler, launcher = BUILDS[build]
        for tool in (compiler[0], *launcher):
            if not shutil.which(tool):
                pytest.skip(f"needs {tool}")
        source = Path(__file__).with_name("ans_driver.c")
        include = f"-I{Path(ans_native.__file__).parent}"
        subprocess.run([*compiler, include, source, "-o", folder / build], check=True)
        self.process = subprocess.Popen(
            [*map(shutil.which, launcher), folder / build],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"ASAN_OPTIONS": "detect_leaks=0"},
        )

    def ask(self, tables, contexts, count, word_count, state, data):
        job = struct.pack("5qQ", *tables.shape, contexts is not None, count, word_count, state)
        arrays = [array.tobytes() for array in (tables, contexts, data) if array is not None]
        self.process.stdin.write(b"".join([job, *arrays]))
        self.process.stdin.flush()
        answer = self.process.stdout.read(16)
        assert answer, "the driver died; see stderr"
        return struct.unpack("Qq", answer)

    def encode(self, tables, contexts, symbols, state):
        state, written = self.ask(tables, contexts, len(symbols), -1, state, symbols)
        return state, np.frombuffer(self.process.stdout.read(4 * written), np.uint32)

    def decode(self, tables, contexts, symbols, state, words):
        answer = self.ask(tables, contexts, len(symbols), len(words), state, words)
        symbols[:] = np.frombuffer(self.process.stdout.read(len(symbols)), np.uint8)
        return answer


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    started = {}

    def get(build):
        if build not in started:
            started[build] = Driver(build, tmp_path_factory.mktemp("driver"))
        return started[build]

    yield get
    for driver in started.values():
        driver.process.communicate()


# Hypothesis takes no fixture of function scope. Outside a class, this one ends with its test.
@pytest.fixture(scope="class", params=["c", "python", *BUILDS])
def loops(request, drivers):
    if request.param != "python" and ans_native.library() is None:
        assert not shutil.which("cc"), "a compiler is here, but the entropy coder was not built"
        pytest.skip("the entropy coder is not built, and there is no compiler")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "python":
            patch.setattr(ans_native, "library", lambda: None)
        if request.param in BUILDS:
            driver = drivers(request.param)
            patch.setattr(ans_native, "encode", driver.encode)
            patch.setattr(ans_native, "decode", driver.decode)
        yield
