"""Turn a `_target_` node into an object. No other place does."""

import inspect
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object
from hydra.utils import instantiate as hydra_instantiate

from runner.config.lightning_alias import as_new_lightning
from runner.config.settings import Node
from runner.errors import UserError, refuse, suggest


def import_plugins(modules: tuple[str, ...] | list[str]) -> None:
    """Make the working directory importable, and import the modules of the `plugins` key."""
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.insert(0, working_directory)
    for name in modules:
        try:
            with as_new_lightning():
                import_module(name)
        except ImportError as error:
            raise UserError(
                f'plugins: "{name}" can\'t be imported: {error}. '
                "Name a module in the working directory or an installed one, without .py."
            ) from error


def locate(node: Node, path: str) -> Any:
    """Import the class or function that `_target_` names. `path` is the node's dotted key."""
    target = node.get("_target_")
    if not isinstance(target, str):
        raise UserError(f"{path}._target_: is missing. Name a class, such as my_file.MyClass.")
    module, _, name = target.rpartition(".")
    try:
        with as_new_lightning():
            return getattr(import_module(module), name)
    except Exception as error:
        cause = error

    # Hydra also finds a method of a class. It logs its failures, so it is asked second.
    is_no_module = isinstance(cause, ModuleNotFoundError) and cause.name == module
    if is_no_module and "." in module:
        with suppress(ImportError):
            return get_object(target)
    raise UserError(
        f'{path}._target_: "{target}" can\'t be imported: {type(cause).__name__}: {cause}. '
        "The working directory and installed packages are searched."
    ) from cause


def parameters(target: Any) -> list[str] | None:
    """List the names of the arguments that `target` takes, or return None if it takes any."""
    try:
        declared = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return None
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared):
        return None
    return [parameter.name for parameter in declared]


def instantiate(node: Node, path: str, *args: Any, **defaults: Any) -> Any:
    """Call the node's `_target_`. `defaults` fill the keys that the node lists as null."""
    refuse_unknown_arguments(node, path)
    filled = dict(node)
    for key, value in node.items():
        if value is None:
            filled[key] = defaults.get(key)
    try:
        build = hydra_instantiate({"_convert_": "all", **filled, "_partial_": True})
        return build(*args)
    except UserError:
        raise
    except Exception as error:
        cause: BaseException = error
        if isinstance(error, InstantiationException) and error.__cause__:
            cause = error.__cause__
        raise UserError(
            f"{path}: {node['_target_']} refused its arguments: {type(cause).__name__}: {cause}"
        ) from error


def refuse_unknown_arguments(node: Node, path: str) -> None:
    """Refuse each key of the node that its `_target_` does not take."""
    known = parameters(locate(node, path))
    if known is None:
        return
    refuse(
        f"{path}.{key}: {node['_target_']} takes no such argument.{suggest(key, known)}"
        for key in node
        if key not in known and not str(key).startswith("_")
    )
