"""Finding the files that `data.path` names."""

from pathlib import Path

from runner.plugin_api import UserError, suggest

from .splitting import named_splits


def existing(value: str | Path | None, what: str, key: str = "data.path") -> Path:
    if not value:
        raise UserError(f"{key}: is not set. Give {what}, as in {key}=PATH.")
    path = Path(value)
    if not path.exists():
        near = [entry.name for entry in visible(path.parent)] if path.parent.is_dir() else []
        hint = suggest(path.name, near)
        raise UserError(
            f"{key}={value}: does not exist. Give {what}.{hint if hint.endswith('?') else ''}"
        )
    return path


def visible(folder: Path) -> list[Path]:
    """The folder's entries in order, without those that systems and editors leave behind."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"{folder}: can't be listed ({error.strerror}).") from error
    litter = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in litter]


def split_files(value: str | None, extension: str) -> dict[str, Path]:
    """One file as `train`, or a folder's file for each split."""
    what = f"a {extension} file, or a folder with train{extension} and test{extension}"
    path = existing(value, what)
    if not path.is_dir():
        return {"train": path}
    if files := named_splits(entry for entry in visible(path) if entry.is_file()):
        return files
    raise UserError(f"data.path={value}: has no train{extension}. Give {what}.")
