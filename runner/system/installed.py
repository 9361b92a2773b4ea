"""Tell the files of Python, its libraries and the system from those of the user."""

import os
import site
import sysconfig
from functools import cache

SHARED_MEMORY = "/dev/shm"
_SYSTEM = (
    *("/dev", "/etc", "/lib", "/proc", "/sys", "/usr/bin", "/usr/lib", "/usr/local/cuda"),
    *("/usr/share/fonts", "/usr/share/zoneinfo"),
)


def is_installed(path: str) -> bool:
    """Whether an absolute path belongs to Python, an installed library or the system."""
    if f"{os.sep}site-packages{os.sep}" in path:
        return True
    return path.startswith(installed_folders()) and not path.startswith(SHARED_MEMORY + os.sep)


@cache
def installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [site.getusersitepackages(), *_SYSTEM]
    return tuple(folder + os.sep for folder in folders)
