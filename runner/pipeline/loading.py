"""`runner.load`: a packed file into a given model, or a run's folder on its own."""

from pathlib import Path
from typing import TypeVar, overload

from torch import nn

from runner.compression.attached.shadow import uncompiled
from runner.compression.format import file as packed_file
from runner.compression.format.file import FilePath
from runner.errors import UserError

M = TypeVar("M", bound=nn.Module)
_PACKED_NAME = "model.safetensors"


@overload
def load(path: FilePath, model: M) -> M: ...
@overload
def load(path: FilePath, model: None = None) -> nn.Module: ...
def load(path: FilePath, model: nn.Module | None = None) -> nn.Module:
    """Load a packed file, or the one in a run's folder. No code that either names is run.

    Args:
        model: a fresh float instance to fill and return, which may be on the meta device. Leave
            it out for a run of a built-in or Hugging Face model, which comes back in eval mode.
    """
    if model is not None:
        uncompiled(model)  # It refuses arguments in the wrong order.
    file = Path(path)
    if file.is_dir():
        file /= _PACKED_NAME
    if model is not None:
        return packed_file.load(file, model)

    if not file.is_file():
        raise UserError(f"{file}: there is no such file. Give the folder of a finished run.")
    if file.name != _PACKED_NAME or not file.with_name("config.yaml").is_file():
        raise UserError(
            f"{path}: a packed file without its run's config.yaml does not say which model it "
            f"holds. Give a fresh instance: runner.load({str(path)!r}, MyNet())."
        )
    # Here, because it imports Hydra.
    from runner.pipeline.rebuilding import load_run

    return load_run(file.parent)
