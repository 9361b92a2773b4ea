"""Find the samples in folders: one folder for each class, or files without labels."""

import logging
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray

from runner.plugin_api import UserError

from .locations import existing, visible
from .splitting import Rows, divide, divide_unlabelled, named_splits
from .tabular.labels import Classes, is_classifier, number_labels

log = logging.getLogger(__name__)


@attrs.frozen
class FileType:
    """The files that count as samples. Messages call them `plural`, and show `example`.

    Attributes:
        companions: the endings of files that may share a sample's name, and are no strays.
    """

    plural: str
    extensions: frozenset[str]
    example: str
    companions: frozenset[str] = frozenset()

    @property
    def layout(self) -> str:
        return f"a folder of {self.plural}, or with a folder of them for each class"

    def find(self, folder: Path, strays: list[str]) -> list[str]:
        """List such files in and below `folder`, in order. Other visible files go to `strays`."""
        files = []
        others = []
        for entry in visible(folder):
            if entry.is_dir():
                leads_up = entry.is_symlink() and folder.resolve().is_relative_to(entry.resolve())
                if not leads_up:
                    files += self.find(entry, strays)
            elif entry.suffix.lower() in self.extensions:
                files.append(str(entry))
            else:
                others.append(entry)
        stems = {Path(file).with_suffix("") for file in files} if self.companions else set()
        for entry in others:
            if entry.suffix.lower() not in self.companions or entry.with_suffix("") not in stems:
                strays.append(str(entry))
        return files

    def report_strays(self, strays: list[str]) -> None:
        if strays:
            log.warning(
                "Skipped %d file(s) that are not %s to use: %s", len(strays), self.plural, strays[0]
            )

    def none_found(self, where: object) -> str:
        return f"{where}: has no {self.plural} ({', '.join(sorted(self.extensions))})."


@attrs.frozen(eq=False)
class FolderSamples:
    """Files and their class numbers. Without labels, those are zeros and there are no names."""

    files: list[str]
    targets: NDArray[np.int64]
    class_names: tuple[str, ...] | None
    split_rows: tuple[Rows, Rows, Rows]

    def splits(self) -> list[tuple[list[str], list[int]]]:
        """Return the files and the targets for training, validation and testing."""
        return [
            ([self.files[row] for row in rows], self.targets[rows].tolist())
            for rows in self.split_rows
        ]


def find_samples(
    path: str | None, file_type: FileType, classes: Classes, pretrained: str | None
) -> FolderSamples:
    """Read the layout of `data.path`, number its classes, and split it. No file is opened."""
    root = existing(path, file_type.layout)
    if not root.is_dir():
        raise UserError(f"data.path={root}: is a file. Give {file_type.layout}.")
    folders = _split_folders(root)
    if any(map(_has_folders, folders.values())):
        try:
            return _labelled_samples(root, folders, file_type, classes, pretrained)
        except UserError as error:
            if not _needs_no_classes(classes, pretrained):
                raise
            log.warning("%s is no classifier, so folders are not labels: %s", pretrained, error)
    if classes is not None:
        raise UserError(
            f"data.classes is set, but {folders['train']} has no class folders. Leave it out, or "
            f"give each class a folder, as in {file_type.example}."
        )
    return _unlabelled_samples(root, folders, file_type)


def find_new_files(path: Path, file_type: FileType) -> tuple[list[str], list[str]]:
    """Return the files that `predict.input` names, and a short name for each."""
    existing(path, f"a file, or a folder of {file_type.plural}", "predict.input")
    if not path.is_dir():
        return [str(path)], [path.name]
    strays: list[str] = []
    files = file_type.find(path, strays)
    file_type.report_strays(strays)
    if not files:
        raise UserError(file_type.none_found(f"predict.input={path}"))
    return files, [Path(file).relative_to(path).as_posix() for file in files]


def _unlabelled_samples(root: Path, folders: dict[str, Path], file_type: FileType) -> FolderSamples:
    files: list[str] = []
    strays: list[str] = []
    counts = {}
    for split, folder in folders.items():
        found = file_type.find(folder, strays)
        if not found:
            raise UserError(f"{file_type.none_found(folder)} Give {file_type.layout}.")
        files += found
        counts[split] = len(found)
    file_type.report_strays(strays)
    split_rows = divide_unlabelled(counts, f"data.path={root}")
    return FolderSamples(files, np.zeros(len(files), np.int64), None, split_rows)


def _labelled_samples(
    root: Path,
    folders: dict[str, Path],
    file_type: FileType,
    classes: Classes,
    pretrained: str | None,
) -> FolderSamples:
    files: list[str] = []
    labels: list[str] = []
    strays: list[str] = []
    places: dict[str, str] = {}
    counts = {}
    for split, folder in folders.items():
        by_class = _files_by_class(folder, file_type, strays)
        counts[split] = sum(map(len, by_class.values()))
        for label, found in by_class.items():
            places.setdefault(label, str(folder / label))
            files += found
            labels += [label] * len(found)
    loose = sum(Path(stray).suffix.lower() in file_type.extensions for stray in strays)
    if loose > len(files) and _needs_no_classes(classes, pretrained):
        raise UserError(f"{root}: most of its {file_type.plural} are in no class's folder.")
    trained = sorted(set(labels[: counts["train"]]))
    names, numbers = number_labels(places, trained, classes, pretrained)
    targets = np.array([numbers[label] for label in labels])

    groups = targets
    is_one_of_each = len(counts) == 1 and len(trained) == len(files)
    # Every group keeps a file for training, which a classifier that knows the classes can spare.
    if is_one_of_each and classes is None and pretrained and is_classifier(pretrained):
        groups = np.zeros_like(targets)
    split_rows = divide(groups, counts, f"data.path={root}")
    file_type.report_strays(strays)
    return FolderSamples(files, targets, names, split_rows)


def _needs_no_classes(classes: Classes, pretrained: str | None) -> bool:
    """Tell whether the model is such as an embedder, whose files may lie in any folders."""
    if classes is not None or not pretrained:
        return False
    return not is_classifier(pretrained)


def _has_folders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in visible(folder))


def _split_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each split. Without split folders, `root` is the training split."""
    folders = [entry for entry in visible(root) if entry.is_dir()]
    splits = named_splits(folders)
    # A class may be called "train", too: beside "plane" and "car", and with no folders in it.
    if len(splits) == 1 and len(folders) > 1 and not _has_folders(splits["train"]):
        splits = {}
    if not splits:
        _refuse_split_without_train(folders)
        return {"train": root}
    unused = [folder.name for folder in folders if folder not in splits.values()]
    if unused:
        log.warning("%s: %s not used. Splits are named train, val, test.", root, ", ".join(unused))
    return splits


def _refuse_split_without_train(folders: list[Path]) -> None:
    for folder in folders:
        if folder.name.lower() not in ("test", "testing", "training"):
            continue
        entries = visible(folder)
        if entries and all(entry.is_dir() for entry in entries):
            raise UserError(
                f"{folder}: looks like a split, but there is no folder named train. Name "
                "the splits train, val and test, or give this folder as data.path."
            )
        return


def _files_by_class(folder: Path, file_type: FileType, strays: list[str]) -> dict[str, list[str]]:
    """Return the files of each class. Other files are added to `strays`."""
    by_class = {}
    for entry in visible(folder):
        if not entry.is_dir():
            strays.append(str(entry))
            continue
        found = file_type.find(entry, strays)
        if not found:
            # Skipping it would shift the numbers of the classes after it.
            raise UserError(f"{entry}: has no {file_type.plural}. Add some, or remove the folder.")
        by_class[entry.name] = found
    if not by_class:
        raise UserError(
            f"{folder}: has no class folders, as in {file_type.example}, but another split has. "
            "Lay all splits out alike."
        )
    return by_class
