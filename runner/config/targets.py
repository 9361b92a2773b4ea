"""The one place that turns a `_target_` node into an object."""

import inspect
import sys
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
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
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
    """The class or function that `_target_` names."""
    target = node.get("_target_")
    if not isinstance(target, str):
        raise UserError(f"{path}._target_: is missing. Name a class, such as my_file.MyClass.")
    module, _, name = target.rpartition(".")
    try:
        with as_new_lightning():
            return getattr(import_module(module), name)
    except Exception as error:
        cause = error
    try:
        # A longer way in, such as a class method. It logs its failures, so it comes second.
        if isinstance(cause, ModuleNotFoundError) and cause.name == module and "." in module:
            return get_object(target)
    except ImportError:
        pass
    raise UserError(
        f'{path}._target_: "{target}" can\'t be imported: {type(cause).__name__}: {cause}. '
        "The working directory and installed packages are searched."
    ) from cause


def parameters(target: Any) -> list[str] | None:
    """The names of the arguments that `target` takes; None if it takes any."""
    try:
        found = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return None
    return None if any(p.kind is p.VAR_KEYWORD for p in found) else [p.name for p in found]


def instantiate(node: Node, path: str, *args: Any, **defaults: Any) -> Any:
    """Call the node's `_target_`. `defaults` fill the keys that the node lists as null."""
    target = locate(node, path)
    node = {key: defaults.get(key) if value is None else value for key, value in node.items()}
    if (known := parameters(target)) is not None:
        refuse(
            f"{path}.{key}: {node['_target_']} takes no such argument.{suggest(key, known)}"
            for key in node
            if key not in known and not str(key).startswith("_")
        )
    try:
        return hydra_instantiate({"_convert_": "all", **node, "_partial_": True})(*args)
    except UserError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) else None
        cause = cause or error
        raise UserError(
            f"{path}: {node['_target_']} refused its arguments: {type(cause).__name__}: {cause}"
        ) from error
