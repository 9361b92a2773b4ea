"""Loading from the Hugging Face hub or a folder: quietly, and never with the repository's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.errors import UserError, require


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = require("transformers.utils.logging", "hf")
    level, bars = verbosity.get_verbosity(), verbosity.is_progress_bar_enabled()
    verbosity.set_verbosity_error()
    verbosity.disable_progress_bar()
    try:
        yield
    finally:
        verbosity.set_verbosity(level)
        if bars:
            verbosity.enable_progress_bar()


def from_pretrained(auto_class: str, name: str, key: str, **options: Any) -> Any:
    """`transformers.<auto_class>.from_pretrained(name)`, where `name` is the value of `key`."""
    loader = getattr(require("transformers", "hf"), auto_class)
    if not isinstance(name, str) or not name:
        raise UserError(f"{key}: give a Hugging Face model's name, or its folder.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"{key}={name}: is not a folder. Give the one that holds config.json.")
    try:
        with _quiet():
            return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON, tokenizer and weight readers each have their own
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        raise UserError(
            f"{key}={name}: {auto_class} can't load it. {cause}\nGive a hub name or a folder with "
            "a model of this kind. Models that bring their own code are not loaded."
        ) from error


def label_names(config: Any) -> tuple[str, ...] | None:
    """A classifier's labels in the order of its outputs, unless they are only placeholders."""
    names = tuple(str(name) for _, name in sorted((config.id2label or {}).items()))
    return None if all(name.startswith("LABEL_") for name in names) else names
