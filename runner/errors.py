"""Errors that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """The user's config or files are wrong. The command prints the message and exits 2."""


def refuse(problems: Iterable[str]) -> None:
    """Raise all problems, if there are any, in one message."""
    if lines := list(dict.fromkeys(problems)):
        raise UserError("\n".join(lines))


def suggest(word: object, known: Iterable[object]) -> str:
    """A sentence to append to an error: the nearest names, else the valid ones."""
    names = [str(name) for name in known]
    if near := get_close_matches(str(word), names, n=3):
        return " Did you mean " + " or ".join(f'"{name}"' for name in near) + "?"
    if not names:
        return ""
    return " Choose from: " + ", ".join(names[:20]) + (", ..." if len(names) > 20 else ".")


def require(module: str, extra: str) -> ModuleType:
    """Import a module of an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'This needs {module}, from the "{extra}" extra. '
            f'Install it from the checkout with: pip install ".[{extra}]"'
        ) from error
