"""Builds the C kernels and the entropy coder. Without a compiler the package still installs."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("plugins/kernels/csrc")

# Both are plain C libraries that ctypes loads, so they need neither torch nor Python's headers.
KERNELS = Extension(
    "runner_plugins.kernels._native",
    sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    extra_compile_args=["-O2", "-g0", "-ffp-contract=fast"],
    optional=True,
    py_limited_api=True,
)
CODER = Extension(
    "runner.compression.format._ans",
    sources=["runner/compression/format/ans.c"],
    extra_compile_args=["-O2", "-g0"],
    optional=True,
    py_limited_api=True,
)


class BuildLibraries(build_ext):
    """Tries the kernels with OpenMP first. Apple's compiler has none, and they get one thread."""

    def build_extension(self, ext: Extension) -> None:
        if ext.name != KERNELS.name:
            super().build_extension(ext)
            return
        flags = ext.extra_compile_args
        ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
        try:
            super().build_extension(ext)
        except CCompilerError:
            ext.extra_compile_args, ext.extra_link_args = flags, []
            super().build_extension(ext)


setup(cmdclass={"build_ext": BuildLibraries}, ext_modules=[KERNELS, CODER])
