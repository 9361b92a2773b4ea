"""Choose which of the user's callbacks take part in a stage, and keep theirs from harming ours."""

import logging
from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)

from runner.errors import UserError

log = logging.getLogger(__name__)

# A ModelCheckpoint's files must load into the user's own model. Those of a smaller or a compressed
# network would not, and would replace the ones that do.
_LEFT_OUT: dict[str, tuple[type, ...]] = {
    "pretrain": (ModelCheckpoint,),
    # Compression lowers the score on purpose, and its schedule must run to the end.
    # An average of masks and codes is neither a mask nor a code.
    "finetune": (ModelCheckpoint, EarlyStopping, WeightAveraging, StochasticWeightAveraging),
}
_STAGE_NAMES = {"pretrain": "pretraining", "finetune": "fine-tuning"}
_OUR_FILE_PREFIXES = ("model.", "partial.")


def for_stage(callbacks: list[Callback], stage: str | None) -> list[Callback]:
    """Drop the callbacks that do not suit the stage, and log that."""
    if stage is None or stage not in _LEFT_OUT:
        return callbacks
    kept = []
    for callback in callbacks:
        if isinstance(callback, _LEFT_OUT[stage]):
            log.info("%s is left out of %s", type(callback).__name__, _STAGE_NAMES[stage])
        else:
            kept.append(callback)
    return kept


def refuse_clashing_files(callbacks: list[Callback], our_folder: Path) -> None:
    """Refuse a ModelCheckpoint that could overwrite or delete the run's own checkpoints."""
    for callback in callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        if callback.dirpath is None or Path(callback.dirpath).resolve() != our_folder.resolve():
            continue
        example = Path(callback.format_checkpoint_name({})).name
        if example.startswith(_OUR_FILE_PREFIXES) and example.split(".")[-2].isdigit():
            raise UserError(
                f'callbacks: ModelCheckpoint\'s filename "{callback.filename}" gives names such as '
                f"{example}, as the run's own checkpoints in that folder have. Choose another "
                "filename or dirpath."
            )
