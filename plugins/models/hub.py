"""Loading from the Hugging Face hub or a folder: quietly, and never with the repository's code."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.plugin_api import UserError, require


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = require("transformers.utils.logging", "hf")
    level, bars = verbosity.get_verbosity(), verbosity.is_progress_bar_enabled()
    # The hub's HTTP client logs every request at INFO.
    clients = {log: log.level for log in map(logging.getLogger, ("httpx", "httpx2"))}
    for log in clients:
        log.setLevel(logging.WARNING)
    verbosity.set_verbosity_error()
    verbosity.disable_progress_bar()
    try:
        yield
    finally:
        for log, before in clients.items():
            log.setLevel(before)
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
        default = " The default is model.name; null turns it off." if key != "model.name" else ""
        raise UserError(
            f"{key}={name}: {auto_class} can't load it. {cause}\nGive a hub name or a folder with "
            f"a model of this kind. Models that bring their own code are not loaded.{default}"
        ) from error


def load_tokenizer(name: str) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", name, "data.pretrained")
    # From a folder without its files, transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(
            f"data.pretrained={name}: has no tokenizer. Save one there with "
            "tokenizer.save_pretrained, or give data.pretrained the name of the model it came from."
        )
    return tokenizer
