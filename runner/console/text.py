"""Escape users' text, so that it stays text wherever it is shown, and shorten lists."""

import re
import shlex
from collections.abc import Iterable, Sequence

# What a terminal obeys, the marks that reverse a line's direction, and the lone surrogates that
# stand for the undecodable bytes of a file name. Line feed and tab are left out.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    r"""Spell control characters out, as in `\x1b[2J`. Line feeds and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_line(text: str) -> str:
    """Spell control characters out, line feeds and tabs too, for text that must fill one line."""
    return escape_controls(text).replace("\n", r"\n").replace("\t", r"\t")


def shell_command(words: Iterable[str]) -> str:
    """Join words into one printable line that a shell splits into the same words."""
    return " ".join(_shell_word(word) for word in words)


def _shell_word(word: str) -> str:
    if escape_line(word) == word:
        return shlex.quote(word)
    # Inside $'...', bash and zsh turn each \xNN back into its byte.
    pieces = []
    for character in word:
        if character.isprintable() and character not in "'\\":
            pieces.append(character)
        else:
            pieces += [f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape")]
    return f"$'{''.join(pieces)}'"


def escape_csv_cell(text: str) -> str:
    """Keep a CSV cell from being run as a formula. Numbers such as -1 stay as they are."""
    if not text.lstrip().startswith(("=", "+", "-", "@")):
        return text
    try:
        float(text)
    except ValueError:
        return f"'{text}"
    return text


def first_few(items: Sequence[str], most: int) -> str:
    """List at most `most` items and count the rest, as in `a, b and 3 more`."""
    listed = ", ".join(items[:most])
    if len(items) > most:
        return f"{listed} and {len(items) - most:,} more"
    return listed
