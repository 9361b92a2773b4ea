"""Builds the C kernels. They are optional: without a compiler the package still installs."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = Path("plugins/kernels/csrc")


class BuildKernels(build_ext):
    """Tries OpenMP first. Apple's compiler has none, and gets kernels that use one thread."""

    def build_extension(self, ext: Extension) -> None:
        flags = ext.extra_compile_args
        ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
        try:
            super().build_extension(ext)
        except CCompilerError:
            ext.extra_compile_args, ext.extra_link_args = flags, []
            super().build_extension(ext)


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        # A plain C library that ctypes loads, so it needs neither torch nor Python's headers.
        Extension(
            "runner_plugins.kernels._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            extra_compile_args=["-O2", "-g0", "-ffp-contract=fast"],
            optional=True,
            py_limited_api=True,
        )
    ],
)
