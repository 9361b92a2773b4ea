import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from runner_plugins.kernels import native
from tests.sources import copy_sources


@pytest.mark.optional
@pytest.mark.parametrize("compiler", ["cc", "clang", "false"])
def test_a_wheel_from_the_sdist_has_the_c_libraries_if_a_compiler_works(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    source = copy_sources(tmp_path / "source")
    command = [sys.executable, "-m", "build", "--outdir", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CC": compiler}, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "runner_plugins/kernels/binary.py" in wheel.namelist()
        built = [wheel.extract(name, tmp_path) for name in wheel.namelist() if "_native" in name]
        coders = [name for name in wheel.namelist() if "format/_ans." in name]
    assert len(built) == len(coders) == (compiler != "false")
    assert all(native.open_library(path).shrink_supports(b"portable") for path in built)
