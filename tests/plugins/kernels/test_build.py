import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from runner_plugins.kernels import native

ROOT = Path(__file__).parents[3]


@pytest.mark.optional
@pytest.mark.parametrize("compiler", ["cc", "clang", "false"])
def test_a_wheel_from_the_sdist_has_kernels_if_a_compiler_works(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    source = tmp_path / "source"
    for folder in ("conf", "plugins", "runner"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, source)
    command = [sys.executable, "-m", "build", "--outdir", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CC": compiler}, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "runner_plugins/kernels/binary.py" in wheel.namelist()
        built = [wheel.extract(name, tmp_path) for name in wheel.namelist() if "_native" in name]
    assert len(built) == (compiler != "false")
    assert all(native.open_library(path).shrink_supports(b"portable") for path in built)
