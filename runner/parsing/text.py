"""Text files as people save them: any Unicode encoding and line end, gzipped or not."""

import codecs
import gzip
import logging
import re
import zlib
from pathlib import Path

from runner.errors import UserError

log = logging.getLogger(__name__)
MAX_BYTES = 256 * 2**20
_CHUNK = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")


def read_text(path: str | Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with `\\n` line ends and no byte-order mark.

    `max_bytes` bounds the content after decompression.
    """
    return decode(_read_bytes(Path(path), max_bytes), str(path))


def decode(data: bytes | str, name: str) -> str:
    """Like `read_text`, for content that is already read. `name` stands in messages."""
    text = data if isinstance(data, str) else _characters(data, name)
    # Joined files have marks in the middle, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if found := _CONTROL.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(
            f"{name}, line {line}: has the control character {found[0]!r}, so the file is damaged "
            "or is not text. Save it as plain text in UTF-8."
        )
    return text


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while len(data) <= max_bytes and (chunk := stream.read(_CHUNK)):
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip file is damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"{path}: can't be read ({error.strerror}). Check the path.") from error
    if len(data) > max_bytes:
        raise UserError(f"{path}: is over the limit of {max_bytes:,} bytes. Use a smaller file.")
    return bytes(data)


def _characters(data: bytes, name: str) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise UserError(f"{name}: is a zip archive or an Office file. Save it as plain text.")
    declared = _declared_encoding(data)
    encoding = declared or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        if declared is None and _is_western(data):
            log.warning("%s, line %d: is not UTF-8, so it is read as Windows-1252.", name, line)
            return data.decode("cp1252")
        raise UserError(
            f"{name}, line {line}: is not valid {encoding.upper()}, so the file is damaged or in "
            "an encoding that can't be told. Save it as UTF-8."
        ) from error


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each Latin letter, digit and comma.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > min(len(data), 4096) / 8 and min(even, odd) * 10 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_western(data: bytes) -> bool:
    """Accents stand alone among ASCII letters; other scripts and damaged UTF-8 come in runs."""
    undefined_or_run = re.search(rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}", data)
    return not undefined_or_run and data.decode("utf-8", "ignore").isascii()
