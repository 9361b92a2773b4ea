"""A clean copy of what a build needs, so that no build writes into the checkout."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def copy_sources(folder):
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    for name in ("conf", "plugins", "runner"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder
