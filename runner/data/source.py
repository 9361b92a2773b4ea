"""The contract of a data source. It needs no Lightning, so bad data is refused early."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from torch import Tensor
from torch.utils.data import Dataset

from runner.errors import UserError


@attrs.frozen(kw_only=True)
class DataInfo:
    """What sizes a model and reads new inputs. Plain JSON values: it is kept in the packed file.

    Attributes:
        kind: for `language_model`, targets are the next tokens [batch, length], or -100 to skip.
            For `segmentation`, they are classes [batch, height, width]. For `unlabelled`, they
            are placeholders that nothing reads, and `num_outputs` is 0. So it is for
            `transcripts`, whose targets are UTF-8 bytes [batch, length], padded with -100.
        input_shape: one sample's shape, without the batch axis.
        num_outputs: the number of classes, regression targets or tokens.
        target_scale: for regression, each training target's mean and standard deviation.
        preprocessing: whatever the source needs to turn new files into the same inputs.
    """

    kind: Literal[
        "classification",
        "regression",
        "language_model",
        "segmentation",
        "unlabelled",
        "transcripts",
    ]
    input_shape: tuple[int, ...]
    num_outputs: int
    class_names: tuple[str, ...] | None = None
    target_scale: tuple[tuple[float, ...], ...] | None = None
    preprocessing: dict[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Splits:
    """Data sets with a length, whose samples are `(inputs, target)`.

    A data set may also have `fetch(indices: Tensor) -> (inputs, targets)`, which makes a whole
    batch at once, and `lengths_for_batching() -> Tensor`, by which scoring puts samples of like
    length into one batch. Random augmentation draws from torch's, numpy's or Python's global
    generator, which the runner seeds before each batch.
    """

    train: Dataset[Any]
    val: Dataset[Any] | None
    test: Dataset[Any]
    info: DataInfo


@attrs.frozen(kw_only=True)
class NewInputs:
    """Samples to predict on: `(inputs, anything)` pairs, and a name for each, such as its file."""

    samples: Dataset[Any]
    names: list[str]


@attrs.frozen(kw_only=True, eq=False)
class GuideRequest:
    """What `DataSource.input_guide` is told.

    Attributes:
        example: a batch of the model's inputs, by the names that exported files use.
        files: the folder in the run that has the tokenizer or processor of `data.pretrained`.
    """

    info: DataInfo
    example: Mapping[str, Tensor]
    files: Path | None = None


@attrs.frozen(kw_only=True)
class InputGuide:
    """How to make the model's inputs without this package, for the README of a run.

    Attributes:
        summary: the preprocessing in plain text, which may hold users' text.
        code: Python that runs in the run's folder. It sets `sample` to a stand-in for the user's
            data, and turns it into `inputs`: a numpy array for each name of the example. It finds
            `json`, `Path`, `np` and `info`, the content of model_info.json.
        packages: what the code needs from pip.
    """

    summary: str
    code: str | None = None
    packages: tuple[str, ...] = ()


class DataSource(ABC):
    """An attrs class whose fields are the keys of its `data` config, structured strictly.

    The constructor reads nothing. The splits depend on the fields and the files only, never on
    the run's seed.
    """

    batch_size: int
    num_workers: int

    @abstractmethod
    def load(self) -> Splits:
        """Read and check the data."""

    def read_inputs(self, path: Path, info: DataInfo) -> NewInputs:
        """Read `predict.input`, preprocessed as `info` records. It must not need `load`."""
        raise UserError(f"predict.input: {type(self).__name__} can't read new inputs from {path}.")

    def input_guide(self, request: GuideRequest) -> InputGuide | None:
        """Say how a sample becomes the model's inputs. None if they are the sample itself."""
        return None
