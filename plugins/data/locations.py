"""Find the files that `data.path` names."""

from pathlib import Path

from runner.plugin_api import UserError, suggest

from .splitting import named_splits


def existing(value: str | Path | None, what: str, key: str = "data.path") -> Path:
    """Return the path that the config `key` gives. Messages ask for `what` it should be."""
    if not value:
        raise UserError(f"{key}: is not set. Give {what}, as in {key}=PATH.")
    path = Path(value)
    if path.exists():
        return path
    message = f"{key}={value}: does not exist. Give {what}."
    if path.parent.is_dir():
        hint = suggest(path.name, [entry.name for entry in visible(path.parent)])
        if hint.endswith("?"):  # a near name, not a list of the whole folder
            message += hint
    raise UserError(message)


def visible(folder: Path) -> list[Path]:
    """List the folder's entries in order, without those that systems and editors leave behind."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder}: can't be listed ({error.strerror}).") from error
    litter = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in litter]


def split_files(value: str | None, extension: str) -> dict[str, Path]:
    """Return the file of each split. A single file is the training split."""
    what = f"a {extension} file, or a folder with train{extension} and test{extension}"
    path = existing(value, what)
    if not path.is_dir():
        return {"train": path}
    files = named_splits(entry for entry in visible(path) if entry.is_file())
    if not files:
        raise UserError(f"data.path={value}: has no train{extension}. Give {what}.")
    return files
