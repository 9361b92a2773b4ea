"""Checkpoint files: Lightning's layout, written atomically, verified, and free of code."""

import logging
import os
import re
import shutil
import struct
import zipfile
import zlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from omegaconf import ListConfig

from runner.errors import UserError
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.system.atomic import atomic_path

log = logging.getLogger(__name__)
FORMAT = 1
KEY = "shrink_runner"
# The zip comment: its length, a mark, and the CRC-32 of every byte before the length.
_SEAL = struct.Struct("<H4sI")
_NAME = re.compile(r"(model(\.pretrain)?|partial\.\d+)\.\d+\.ckpt")
_MARK = b"SRCK"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_reported: set[str] = set()


def file_name(epoch: int, batch: int | None, pretrain: bool) -> str:
    if batch is not None:
        return f"partial.{epoch:03d}.{batch:06d}.ckpt"
    return f"model.pretrain.{epoch:03d}.ckpt" if pretrain else f"model.{epoch:03d}.ckpt"


def write(saved: CheckpointInfo, content: dict[str, Any]) -> None:
    header = {"format": FORMAT, **attrs.asdict(saved, filter=lambda a, _: a.name != "path")}
    with atomic_path(saved.path) as partial, partial.open("w+b") as file:
        try:
            torch.save(_encode({**content, KEY: header}), file)
        except RuntimeError as error:
            # torch hides a full disk behind an error about positions in its archive.
            raise OSError(f"{saved.path} can't be written: {error.__context__ or error}") from error
        body = file.tell() - 2
        checksum = _crc(file, body)
        file.seek(body)
        file.write(_SEAL.pack(_SEAL.size - 2, _MARK, checksum))


def read(path: Path) -> dict[str, Any]:
    content: dict[str, Any] = _decode(torch.load(path, map_location="cpu", weights_only=True))
    return content


def inspect(path: Path) -> CheckpointInfo:
    """Verify a checkpoint and say where it stands. It may also be one that Lightning wrote."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _SEAL.size, 0))
        body = file.tell()
        _, mark, checksum = _SEAL.unpack(file.read().ljust(_SEAL.size))
        if mark == _MARK:
            damaged = _crc(file, body) != checksum
        else:
            damaged = zipfile.ZipFile(file).testzip() is not None
    if damaged:
        raise ValueError("its checksum does not match")
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if KEY not in content:
        return CheckpointInfo(path=path, epoch=content["epoch"] + 1, step=content["global_step"])
    header = dict(content[KEY])
    if header.pop("format") > FORMAT:
        raise UserError(f"{path} is from a newer release of Shrink Runner. Upgrade to read it.")
    return CheckpointInfo(path=path, **header)


def inspect_named(path: str) -> CheckpointInfo:
    """The checkpoint of `resume.load`."""
    try:
        return inspect(Path(path))
    except UserError:
        raise
    except Exception as error:
        cause = str(error).split("\n")[0][:120]
        raise UserError(
            f'resume.load: "{path}" is not a whole checkpoint of tensors and plain values '
            f"({type(error).__name__}: {cause}). To take only a file's weights, use weights=."
        ) from error


def scan(folder: Path) -> list[CheckpointInfo]:
    """The valid checkpoints in a folder. Damaged ones are set aside."""
    found = []
    for path in sorted(folder.glob("*.ckpt")):
        # A callback of the user's may write its own checkpoints here.
        if not _NAME.fullmatch(path.name):
            continue
        try:
            found.append(inspect(path))
        except (UserError, PermissionError, MemoryError):
            raise
        except Exception as error:
            names = (path.with_name(f"{path.name}.damaged{n or ''}") for n in count())
            aside = next(name for name in names if not name.exists())
            path.replace(aside)
            log.warning("%s is damaged (%s). It is set aside as %s.", path, error, aside.name)
    return found


def link(source: Path, target: Path) -> None:
    """Checkpoints never change in place, so a second name is as good as a copy."""
    with atomic_path(target) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


def _crc(file: Any, length: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, length, 1 << 20):
        checksum = zlib.crc32(file.read(min(1 << 20, length - start)), checksum)
    return checksum


def _encode(value: Any) -> Any:
    """Reduce users' state to what `weights_only` loads."""
    if type(value) in (*_PLAIN, Counter) or isinstance(value, torch.Tensor):
        return value
    if type(value) is OrderedDict and hasattr(value, "_metadata"):
        encoded: Any = OrderedDict((key, _encode(item)) for key, item in value.items())
        encoded._metadata = value._metadata
        return encoded
    if isinstance(value, Mapping):
        return {_encode(key): _encode(item) for key, item in value.items()}
    if isinstance(value, list | ListConfig):
        return [_encode(item) for item in value]
    if isinstance(value, tuple | set):
        return (set if isinstance(value, set) else tuple)(_encode(item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"__array__": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, Path):
        return {"__path__": str(value)}
    if isinstance(value, str):
        return str.__str__(value)
    if (kind := type(value).__name__) not in _reported:
        _reported.add(kind)
        log.warning("Checkpoints hold tensors and plain values only; a %s is left out.", kind)
    return None


def _decode(value: Any) -> Any:
    if type(value) is dict:
        if "__array__" in value:
            return np.array(value["__array__"], dtype=value["dtype"])
        if "__path__" in value:
            return Path(value["__path__"])
        return {key: _decode(item) for key, item in value.items()}
    return type(value)(map(_decode, value)) if type(value) in (list, tuple) else value
