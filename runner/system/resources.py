"""How much memory and disk a job can get on this machine, and giving memory back."""

import ctypes
import platform
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_bytes() -> int:
    """Return all memory and swap, or a container's limit. What is free now would vary."""
    total: int = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):  # The file says "max" where there is no limit.
        return min(total, int(_CONTAINER_LIMIT.read_text(encoding="ascii")))
    return total


def return_freed_memory() -> None:
    """Have glibc hand back the holes in its heap. Small objects that live on would keep them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_disk_bytes(folder: Path) -> int:
    """Return the room in a folder, which need not exist yet."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free
