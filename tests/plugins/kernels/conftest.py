"""`backend` runs a test once on every instruction set and special build of the C code."""

import ctypes
import platform
import shutil
import struct
import subprocess
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from runner_plugins.kernels import native

SOURCES = Path(native.__file__).parent / "csrc"
AVX2_FLAGS = ["avx2", "fma3"]
AVX512_FLAGS = [*AVX2_FLAGS, "avx512_bw", "avx512_dq", "avx512_vl"]
X86_FLAGS = {
    "avx512_vpopcntdq": [*AVX512_FLAGS, "avx512_vpopcntdq"],
    "avx512_vnni": [*AVX512_FLAGS, "avx512_vnni"],
    "avx512": AVX512_FLAGS,
    "avx2": AVX2_FLAGS,
}


def cpu_isas():
    """List what this CPU runs, fastest first. Torch is asked, and not the library under test."""
    capabilities = torch.cpu.get_capabilities()
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ["neon_dotprod"] * bool(capabilities.get("dot")) + ["neon", "portable"]
    found = [isa for isa, flags in X86_FLAGS.items() if all(map(capabilities.get, flags))]
    return [*found, "portable"]


CPU_ISAS = cpu_isas()
SANITIZED = ["gcc", "-O0", "-fsanitize=address", "-fopenmp"]
SANITIZED_ISAS = CPU_ISAS
if "avx2" in CPU_ISAS and not X86_FLAGS.keys() <= set(CPU_ISAS):
    # This CPU lacks a part of AVX-512, so all of it is emulated.
    EMULATED = Path(__file__).with_name("emulated")
    SANITIZED += [f"-I{EMULATED}", "-D__builtin_cpu_supports(feature)=1", "-Wno-psabi"]
    SANITIZED_ISAS = [*X86_FLAGS, "portable"]
BUILDS = {
    "sanitized": (SANITIZED, []),
    "arm": (["aarch64-linux-gnu-gcc", "-O2", "-static"], ["qemu-aarch64"]),
}


def backends(*left_out):
    """Name each build and instruction set, but for sets that add nothing to the code under test."""
    isas = [name for name in native.ISAS if name not in left_out]
    return [
        *(name for name in isas if "neon" not in name or name in CPU_ISAS),
        *(f"sanitized-{name}" for name in isas if "neon" not in name),
        *(f"arm-{name}" for name in isas if "neon" in name),
    ]


class Driver:
    """A process of driver.c."""

    def __init__(self, build, folder):
        compiler, launcher = BUILDS[build]
        for tool in (compiler[0], *launcher):
            if not shutil.which(tool):
                pytest.skip(f"needs {tool}")
        files = [Path(__file__).with_name("driver.c"), *SOURCES.glob("*.c")]
        program = folder / build
        subprocess.run([*compiler, f"-I{SOURCES}", *files, "-o", program], check=True)
        self.process = subprocess.Popen(
            [*launcher, program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"},
            executable=shutil.which(launcher[0]) if launcher else None,
        )

    def run(self, isa, operation, *fields, fixed=None, work):
        if fixed is not None:
            fields += fixed.fields
        request = [struct.pack("32s32sqq", isa.encode(), operation.encode(), 3, len(fields))]
        for field in fields:
            if isinstance(field, torch.Tensor):
                assert field.is_contiguous()
                data = ctypes.string_at(field.data_ptr(), field.nbytes)
                request += [struct.pack("q", len(data)), data]
            else:
                request.append(struct.pack("qq", -1, field or 0))
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        status = self.process.stdout.read(1)
        assert status, f"{operation} failed; see stderr"
        for field in fields:
            if isinstance(field, torch.Tensor):
                data = self.process.stdout.read(field.nbytes)
                ctypes.memmove(field.data_ptr(), data, len(data))
        native.check_status(operation, status[0])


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


@pytest.fixture(scope="session")
def built():
    if native.library() is None:
        assert not shutil.which("cc"), "a compiler is here, but the C kernels were not built"
        pytest.skip("the C kernels are not built, and there is no compiler")
    assert native.supported_isas() == CPU_ISAS


@pytest.fixture(scope="class", params=backends("avx512_vnni", "neon_dotprod"))
def backend(request, drivers, built):
    yield from running_on(request, drivers)


@pytest.fixture(scope="class", params=backends("avx512_vpopcntdq"))
def int8_backend(request, drivers, built):
    yield from running_on(request, drivers)


def running_on(request, drivers):
    build, _, isa = request.param.rpartition("-")
    if build != "arm" and isa not in (SANITIZED_ISAS if build else CPU_ISAS):
        pytest.skip(f"this CPU has no {isa}")
    with pytest.MonkeyPatch.context() as patch:
        if build:
            driver = drivers(build)
            patch.setenv(native.ISA_VARIABLE, "portable")  # or oneDNN may be preferred to C
            patch.setattr(native, "run", partial(driver.run, isa))
        else:
            patch.setenv(native.ISA_VARIABLE, isa)
            native.isa.cache_clear()
            assert native.isa() == isa
        yield request.param
    native.isa.cache_clear()


@pytest.fixture
def calls(monkeypatch, built):
    """How often each C operation has run."""
    counts, run = Counter(), native.run

    def counted(operation, *fields, **options):
        counts[operation] += 1
        run(operation, *fields, **options)

    monkeypatch.setattr(native, "run", counted)
    return counts
