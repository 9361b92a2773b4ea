"""Read text files as people save them: in any encoding, with any line ends, gzipped or not."""

import gzip
import logging
import re
import zlib
from contextlib import suppress
from pathlib import Path

from runner.errors import UserError

log = logging.getLogger(__name__)
MAX_BYTES = 256 * 2**20
_CHUNK = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19]")
# Text from the web has a stray control character here and there. Random bytes have 7% of them.
_MAX_CONTROL_SHARE = 0.01


def read_text(
    path: str | Path,
    max_bytes: int = MAX_BYTES,
    *,
    encoding: str | None = None,
    encoding_key: str | None = "data.encoding",
) -> str:
    """Return the file's text, with `\\n` line ends and no byte-order mark.

    Args:
        max_bytes: the limit on the content, after decompression.
        encoding: one of Python's codecs. Without one, a file that is neither UTF-8 nor marked as
            UTF-16 or UTF-32 is read by a guess, with a warning.
        encoding_key: the config key that sets `encoding`, if there is one. Messages name it.
    """
    data = _read_bytes(Path(path), max_bytes)
    return decode(data, str(path), encoding, encoding_key)


def decode(
    data: bytes | str,
    name: str,
    encoding: str | None = None,
    encoding_key: str | None = "data.encoding",
) -> str:
    """Do what `read_text` does, for content that is already read. Messages call it `name`."""
    if isinstance(data, str):
        text = data
    elif data.startswith(_ZIP_MAGIC):
        raise UserError(f"{name}: is a zip archive or an Office file. Save it as plain text.")
    elif encoding is None:
        text = _decode_by_guess(data, name, encoding_key)
    else:
        text = _decode_as(encoding, data, name, encoding_key)

    # Joined files have marks in the middle, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    _refuse_binary(text, name)
    return text


def _refuse_binary(text: str, name: str) -> None:
    """Raise for a zero byte, or for more control characters than text has."""
    control = _CONTROL.search(text)
    if control is None:
        return
    if "\x00" in text or len(_CONTROL.findall(text)) > _MAX_CONTROL_SHARE * len(text):
        line = text.count("\n", 0, control.start()) + 1
        raise UserError(
            f"{name}, line {line}: has the control character {control[0]!r}, so the file is "
            "damaged or is not text. Save it as plain text in UTF-8."
        )


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            read = file.read
            if file.peek(2).startswith(_GZIP_MAGIC):
                read = gzip.GzipFile(fileobj=file).read
            while len(data) <= max_bytes:
                chunk = read(_CHUNK)
                if not chunk:
                    break
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip file is damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise UserError(f"{path}: can't be read ({error.strerror}). Check the path.") from error
    if len(data) > max_bytes:
        raise UserError(f"{path}: is over the limit of {max_bytes:,} bytes. Use a smaller file.")
    return bytes(data)


def _decode_as(encoding: str, data: bytes, name: str, key: str | None) -> str:
    try:
        return data.decode(encoding)
    except LookupError as error:
        raise UserError(
            f"{key}={encoding}: is not a text encoding. Use a name such as utf-8, cp1252 or "
            "shift_jis."
        ) from error
    except UnicodeError as error:
        raise UserError(
            f"{name}: is damaged, or is not in {key}={encoding} ({error}). Name the encoding "
            "that it was saved in."
        ) from error


def _decode_by_guess(data: bytes, name: str, key: str | None) -> str:
    # Left to choose among all of these, charset_normalizer takes many short files of UTF-8 or
    # Windows-1252 for UTF-16. Real UTF-16 has a zero byte in each Latin letter, digit and comma.
    start = data[:4096]
    if start.count(0) > len(start) / 8:
        candidates = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
    else:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8")
        candidates = ["utf_16", "utf_32", "cp1252"]

    from charset_normalizer import from_bytes  # here, so that UTF-8 does not pay for the import

    # Without `cp_isolation`, short Western files are taken for other code pages. The threshold
    # lets through text that looks unlike prose, such as a table.
    guess = from_bytes(data, cp_isolation=candidates, threshold=1e9).best()
    fix = "save the file as UTF-8"
    if key:
        fix = f"name its encoding in {key}, or {fix}"
    if guess is None:
        raise UserError(f"{name}: is damaged, or in an encoding that can't be told. Please {fix}.")
    if not guess.bom:
        log.warning(
            "%s: is not UTF-8, so it is read as %s. If that is wrong, %s.",
            name,
            guess.encoding,
            fix,
        )
    return str(guess)
