"""Write and read checkpoint files: in Lightning's layout, atomic, verified, and free of code."""

import io
import logging
import os
import pickle
import re
import shutil
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import attrs
import torch

from runner.errors import UserError
from runner.runs.checkpoints import plain_values
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.inputs import tracker
from runner.system.atomic import atomic_path

log = logging.getLogger(__name__)
FORMAT = 1
# The key of our header among Lightning's entries.
KEY = "shrink_runner"
_OWN_NAME = re.compile(r"(model(\.pretrain)?|partial\.\d+)\.\d+\.ckpt")
# A file ends in a zip comment: its length, a mark, and the CRC-32 of every byte before the length.
_TRAILER = struct.Struct("<H4sI")
_LENGTH_BYTES = 2
_MARK = b"SRCK"
_CHUNK_BYTES = 1 << 20


class DamagedCheckpoint(ValueError):
    """The file could be read, and its bytes are wrong."""


def file_name(epoch: int, batch: int | None, pretrain: bool) -> str:
    """Name the checkpoint before `batch`, or with None the one after the epoch."""
    if batch is not None:
        return f"partial.{epoch:03d}.{batch:06d}.ckpt"
    if pretrain:
        return f"model.pretrain.{epoch:03d}.ckpt"
    return f"model.{epoch:03d}.ckpt"


def write(saved: CheckpointInfo, content: dict[str, Any]) -> None:
    """Write `content` to `saved.path`, with `saved` as its header and a checksum at its end."""
    # Objects among the hyperparameters are no loss: a restart builds them from the config.
    stored = {
        key: plain_values.encode(value, warn=not str(key).endswith("hyper_parameters"))
        for key, value in {**content, KEY: _as_header(saved)}.items()
    }
    with tracker.checkpointing(), atomic_path(saved.path) as partial, partial.open("w+b") as file:
        try:
            torch.save(stored, file)
        except RuntimeError as error:
            # torch hides a full disk behind an error about positions in its archive.
            cause = error.__context__ or error
            raise OSError(f"{saved.path} can't be written: {cause}") from error

        # The trailer replaces the length of torch's empty comment.
        body_length = file.tell() - _LENGTH_BYTES
        checksum = _crc32(file, body_length)
        file.seek(body_length)
        file.write(_TRAILER.pack(_TRAILER.size - _LENGTH_BYTES, _MARK, checksum))


def read(path: Path) -> dict[str, Any]:
    """Load a checkpoint's content onto the CPU. `inspect` is what verifies it."""
    stored = torch.load(path, map_location="cpu", weights_only=True)
    content: dict[str, Any] = plain_values.decode(stored)
    return content


def inspect(path: Path) -> CheckpointInfo:
    """Verify a checkpoint and say where it stands. It may also be one that Lightning wrote.

    Raises:
        DamagedCheckpoint: its bytes are wrong. No other error says anything about them.
    """
    try:
        _verify(path)
    except OSError as error:
        # A failed read, unlike a failed open, does not name its file.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if KEY in content:
            return _from_header(path, content[KEY])
        return CheckpointInfo(path=path, epoch=content["epoch"] + 1, step=content["global_step"])
    except (pickle.UnpicklingError, KeyError) as error:
        raise DamagedCheckpoint(f"{type(error).__name__}: {_first_line(error)}") from error


def inspect_named(path: str) -> CheckpointInfo:
    """Inspect the file that `resume.load` names, and blame that key if it is no checkpoint."""
    try:
        return inspect(Path(path))
    except UserError:
        raise
    except Exception as error:
        is_wrong_path = isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError)
        if isinstance(error, OSError) and not is_wrong_path:
            raise
        raise UserError(
            f'resume.load: "{path}" is not a whole checkpoint of tensors and plain values '
            f"({_first_line(error)}). To take only a file's weights, use weights=."
        ) from error


def scan(folder: Path) -> list[CheckpointInfo]:
    """List the valid checkpoints in a folder, and rename the damaged ones.

    A file that can't be read may be healthy, so its error is raised and it stays.
    """
    valid = []
    for path in sorted(folder.glob("*.ckpt")):
        # A callback of the user's may write its own checkpoints here.
        if not _OWN_NAME.fullmatch(path.name):
            continue
        try:
            valid.append(inspect(path))
        except DamagedCheckpoint as error:
            new_name = _set_aside(path)
            log.warning("%s is damaged (%s). It is set aside as %s.", path, error, new_name)
    return valid


def link(source: Path, target: Path) -> None:
    """Give a checkpoint a second name. It never changes in place, so that is as good as a copy."""
    with atomic_path(target) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


def _as_header(saved: CheckpointInfo) -> dict[str, Any]:
    header = {"format": FORMAT, **attrs.asdict(saved)}
    del header["path"]
    header["merit"] = header.pop("signed_score")
    return header


def _from_header(path: Path, header: dict[str, Any]) -> CheckpointInfo:
    fields = dict(header)
    if fields.pop("format") > FORMAT:
        raise UserError(f"{path} is from a newer release of Shrink Runner. Upgrade to read it.")
    fields["signed_score"] = fields.pop("merit", None)
    return CheckpointInfo(path=path, **fields)


def _verify(path: Path) -> None:
    """Check the file's checksum; without one of ours, those of the zip archive's members."""
    body_length = max(path.stat().st_size - _TRAILER.size, 0)
    with path.open("rb") as file:
        file.seek(body_length)
        trailer = file.read().ljust(_TRAILER.size)
        _, mark, checksum = _TRAILER.unpack(trailer)
        if mark == _MARK:
            is_whole = _crc32(file, body_length) == checksum
        else:
            file.seek(0)
            is_whole = _is_whole_archive(file.read())
    if not is_whole:
        raise DamagedCheckpoint("it is cut short, or its checksum does not match")


def _is_whole_archive(data: bytes) -> bool:
    """Test bytes in memory, because `zipfile` reports a failed read as a bad archive."""
    try:
        return zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    except MemoryError:
        raise
    except Exception:
        return False


def _crc32(file: BinaryIO, length: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, length, _CHUNK_BYTES):
        chunk = file.read(min(_CHUNK_BYTES, length - start))
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _set_aside(path: Path) -> str:
    """Rename a damaged file without replacing an earlier one, and return its new name."""
    aside = path.with_name(f"{path.name}.damaged")
    number = 0
    while aside.exists():
        number += 1
        aside = path.with_name(f"{path.name}.damaged{number}")
    path.replace(aside)
    return aside.name


def _first_line(error: Exception) -> str:
    return str(error).split("\n")[0][:120]
