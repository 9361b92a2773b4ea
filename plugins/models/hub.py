"""Load from the Hugging Face hub or a folder: quietly, and never with the repository's code."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.plugin_api import UserError, require


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Turn off the warnings, progress bars and request logs of transformers for one block."""
    hf_logging = require("transformers.utils.logging", "hf")
    verbosity = hf_logging.get_verbosity()
    bars_were_enabled = hf_logging.is_progress_bar_enabled()
    # The hub's HTTP client logs every request at INFO.
    http_loggers = [logging.getLogger(name) for name in ("httpx", "httpx2")]
    http_levels = {logger: logger.level for logger in http_loggers}

    for logger in http_loggers:
        logger.setLevel(logging.WARNING)
    hf_logging.set_verbosity_error()
    hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        for logger, level in http_levels.items():
            logger.setLevel(level)
        hf_logging.set_verbosity(verbosity)
        if bars_were_enabled:
            hf_logging.enable_progress_bar()


def at_revision(name: str, revision: str | None) -> str:
    """Join a hub name and `model.revision` to NAME@REVISION, which `from_pretrained` takes."""
    if revision is None:
        return name
    if not isinstance(revision, str):
        raise UserError(
            f"model.revision={revision}: is read as a number. Quote it: \"model.revision='...'\"."
        )
    if Path(str(name)).is_dir():
        raise UserError(
            f"model.revision={revision}: {name} is a folder, which has no revisions. Leave it out."
        )
    return f"{name}@{revision}"


def from_pretrained(auto_class: str, name: str, key: str, **options: Any) -> Any:
    """Call `transformers.<auto_class>.from_pretrained(name)`, which may download files.

    A hub name may end in `@` and a commit, a branch or a tag.
    `key` is the config key that holds `name`. Any failure becomes a UserError that names it.
    """
    loader = getattr(require("transformers", "hf"), auto_class)
    if not isinstance(name, str) or not name:
        raise UserError(f"{key}: give a Hugging Face model's name, or its folder.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UserError(f"{key}={name}: is not a folder. Give the one that holds config.json.")
    repository, revision = _split_revision(name)
    if revision is not None:
        options["revision"] = revision
    try:
        with silence_transformers():
            return loader.from_pretrained(repository, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON, tokenizer and weight readers each have their own
        message = str(error).strip() or type(error).__name__
        if isinstance(error, ImportError) and "timm" in message:
            raise UserError(
                f"{key}={name}: needs timm. Install the torchvision that fits your build of "
                "torch (see pytorch.org), and then: pip install timm"
            ) from error
        cause = message.splitlines()[0][:300]
        hint = ""
        if key != "model.name":
            hint = " The default is model.name; null turns it off."
        raise UserError(
            f"{key}={name}: {auto_class} can't load it. {cause}\nGive a hub name or a folder with "
            f"a model of this kind. Models that bring their own code are not loaded.{hint}"
        ) from error


def find_file(name: str, file: str) -> Path | None:
    """Return a file of a model that `from_pretrained` has read, or None if it has no such file."""
    repository, revision = _split_revision(name)
    if Path(repository).is_dir():
        path = Path(repository, file)
        return path if path.is_file() else None
    hub = require("huggingface_hub", "hf")
    try:
        with silence_transformers():
            return Path(hub.hf_hub_download(repository, file, revision=revision))
    except hub.errors.EntryNotFoundError:
        return None


def _split_revision(name: str) -> tuple[str, str | None]:
    if "@" not in name or Path(name).is_dir():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision


def load_tokenizer(name: str) -> Any:
    """Load the tokenizer that `data.pretrained` names, and refuse one without a vocabulary."""
    tokenizer = from_pretrained("AutoTokenizer", name, "data.pretrained")
    # From a folder without its files, transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(
            f"data.pretrained={name}: has no tokenizer. Save one there with "
            "tokenizer.save_pretrained, or give data.pretrained the name of the model it came from."
        )
    return tokenizer
