"""The three splits of a run, from a data source or from a LightningDataModule."""

import logging
from collections.abc import Mapping
from typing import Any

import attrs

from runner.config.settings import Node, Settings
from runner.config.targets import instantiate, locate, parameters
from runner.data import batches
from runner.data.batches import Batches
from runner.data.source import DataInfo, DataSource
from runner.errors import UserError
from runner.parsing.schema import Positive, structure

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Loaders:
    """`info` comes with a data source, and `module` is the user's LightningDataModule."""

    train: Batches | None
    val: Batches | None
    test: Batches
    info: DataInfo | None = None
    module: Any = None


def make_source(node: Node) -> DataSource | None:
    """The configured data source; None if the data comes from a Lightning class."""
    target: Any = locate(node, "data") if node.get("_target_", "") is not None else None
    if DataSource not in getattr(target, "__mro__", ()):
        return None
    arguments = {key: value for key, value in node.items() if key != "_target_"}
    source: DataSource = structure(arguments, target, "data")
    return source


def of_source(source: DataSource, settings: Settings) -> Loaders:
    splits = source.load()

    def loader(samples: Any, *, shuffle: bool = False) -> Batches:
        seed = settings.seed if shuffle else 0
        return batches.of_dataset(
            samples, source.batch_size, source.num_workers, seed, shuffle=shuffle
        )

    return Loaders(
        train=loader(splits.train, shuffle=not settings.trainer.get("overfit_batches")),
        val=None if splits.val is None else loader(splits.val),
        test=loader(splits.test),
        info=splits.info,
    )


def of_datamodule(settings: Settings, trainer: Any) -> Loaders:
    """Its hooks see `trainer` until a real one takes over."""
    node = dict(settings.data)
    known = parameters(locate(node, "data"))
    batch_size = None
    if known is not None and "batch_size" not in known and "batch_size" in node:
        batch_size = structure(node.pop("batch_size"), Positive, "data.batch_size")
    # The same seed for every run, so that a random split is the same split.
    batches.seed_everything(0)
    module = instantiate(node, "data")
    if not hasattr(module, "train_dataloader"):
        raise UserError(f"data._target_: {node['_target_']} is not a LightningDataModule.")
    module.trainer = trainer
    return of_hooks(module, settings, batch_size)


def of_hooks(owner: Any, settings: Settings, batch_size: int | None) -> Loaders:
    """From Lightning's data hooks, which a data module or the LightningModule itself has."""
    from lightning.pytorch import LightningDataModule
    from lightning.pytorch.utilities.model_helpers import is_overridden

    separate = isinstance(owner, LightningDataModule)

    def finish(batch: Any) -> Any:
        if not separate:
            return batch
        return owner.on_after_batch_transfer(owner.on_before_batch_transfer(batch, 0), 0)

    def loader(split: str, stage: str) -> Batches | None:
        if not is_overridden(f"{split}_dataloader", owner):
            return None
        if split != "val":
            batches.seed_everything(0)
            owner.setup(stage)
        found = getattr(owner, f"{split}_dataloader")()
        if isinstance(found, list | tuple) and found and split != "train":
            if len(found) > 1:
                log.warning("Of the %d %s loaders, the first is scored.", len(found), split)
            found = found[0]
        elif isinstance(found, list | tuple | Mapping) and found:
            found = _Combined(found)
        if found is None or (isinstance(found, list) and not found):
            return None
        return batches.of_loader(
            found, settings.seed if split == "train" else 0, finish, batch_size
        )

    try:
        owner.prepare_data()
        if not is_overridden("train_dataloader", owner):
            owner.setup("fit")
        train, val, test = loader("train", "fit"), loader("val", "fit"), loader("test", "test")
    except OSError as error:
        raise UserError(f"data: {type(owner).__name__} can't read its files: {error}") from error
    if test is None:
        if val is None:
            raise UserError(
                f"data: {type(owner).__name__} has no test_dataloader and no val_dataloader, "
                "so nothing could be scored. Add one."
            )
        test = val
    return Loaders(train=train, val=val, test=test, module=owner if separate else None)


@attrs.frozen
class _Combined:
    """Several training loaders at once, as Lightning combines them."""

    loaders: Any

    def __iter__(self) -> Any:
        from lightning.pytorch.utilities import CombinedLoader

        return (batch for batch, _, _ in CombinedLoader(self.loaders, "max_size_cycle"))
