"""Keep all of a pretrained model but its weights in a folder, which then stands in for its name."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.plugin_api import UserError

from .hf.sentence_files import sentence_files
from .hub import at_revision, find_file, load_tokenizer, silence_transformers
from .pretrained import SOURCE_FILE

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def keep_files(
    name: str, revision: str | None, folder: Path, class_names: Sequence[str] | None
) -> None:
    """Fill `folder` with the config, tokenizer, processor and pooling of a hub name or a folder.

    Args:
        class_names: what the run calls the outputs of a classifier, whose head may be new.
    """
    source = at_revision(name, revision)
    folder.mkdir()
    copy_files(source, folder)
    record = {"name": name, "revision": _commit(source), "class_names": class_names}
    (folder / SOURCE_FILE).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def copy_files(source: str, folder: Path) -> None:
    """Copy all of a model's files but its weights."""
    for file in (*_SETTINGS, *sentence_files(source)):
        found = find_file(source, file)
        if found is not None:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(found, folder / file)
    with suppress(UserError), silence_transformers():  # A model of images has no tokenizer.
        load_tokenizer(source).save_pretrained(folder)


def _commit(source: str) -> str | None:
    """The hub's cache has a folder for each commit. A user's own folder has no commit."""
    config = find_file(source, "config.json")
    if config is None or config.parent.parent.name != "snapshots":
        return None
    return config.parent.name
