"""Errors that the user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

_MOST_NAMES_SHOWN = 20


class UserError(ValueError):
    """The user's config or files are wrong. The command prints the message and exits 2."""


def refuse(problems: Iterable[str]) -> None:
    """Raise all problems, if there are any, in one message."""
    distinct = list(dict.fromkeys(problems))
    if distinct:
        raise UserError("\n".join(distinct))


def suggest(word: object, known: Iterable[object]) -> str:
    """Return a sentence to append to an error: the nearest names, or else the valid ones."""
    names = [str(name) for name in known]
    if not names:
        return ""
    nearest = get_close_matches(str(word), names, n=3)
    if nearest:
        quoted = " or ".join(f'"{name}"' for name in nearest)
        return f" Did you mean {quoted}?"
    shown = ", ".join(names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        return f" Choose from: {shown}, ..."
    return f" Choose from: {shown}."


def require(module: str, extra: str) -> ModuleType:
    """Import a module of an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(module, extra) from error


def require_extra(module: str, extra: str) -> None:
    """Say how to install an extra if its top-level `module` is missing. Nothing is imported."""
    if find_spec(module) is None:
        raise _missing(module, extra)


def _missing(module: str, extra: str) -> UserError:
    return UserError(
        f'This needs {module}, from the "{extra}" extra. '
        f'Install it from the checkout with: pip install ".[{extra}]"'
    )
