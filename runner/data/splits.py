"""Load the three splits of a run, from a data source or from a LightningDataModule."""

import logging
from collections.abc import Iterator, Mapping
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
    """Build the configured data source. Return None if the data comes from a Lightning class."""
    comes_from_model = "_target_" in node and node["_target_"] is None
    if comes_from_model:
        return None
    target = locate(node, "data")
    if DataSource not in getattr(target, "__mro__", ()):
        return None
    arguments = {key: value for key, value in node.items() if key != "_target_"}
    source: DataSource = structure(arguments, target, "data")
    return source


def of_source(source: DataSource, settings: Settings) -> Loaders:
    """Read the source's files, and batch its splits."""
    splits = source.load()

    def batched(samples: Any, *, shuffle: bool = False) -> Batches:
        seed = settings.seed if shuffle else 0
        return batches.of_dataset(
            samples, source.batch_size, source.num_workers, seed, shuffle=shuffle
        )

    train = batched(splits.train, shuffle=not settings.trainer.get("overfit_batches"))
    val = None
    if splits.val is not None:
        val = batched(splits.val)
    return Loaders(train=train, val=val, test=batched(splits.test), info=splits.info)


def of_datamodule(settings: Settings, trainer: Any) -> Loaders:
    """Build the data module and take its loaders. It sees `trainer` until a real one takes over."""
    node = dict(settings.data)
    argument_names = parameters(locate(node, "data"))
    takes_batch_size = argument_names is None or "batch_size" in argument_names
    batch_size = None
    if "batch_size" in node and not takes_batch_size:
        batch_size = structure(node.pop("batch_size"), Positive, "data.batch_size")

    # The same seed for every run, so that a random split is the same split.
    batches.seed_everything(0)
    module = instantiate(node, "data")
    if not hasattr(module, "train_dataloader"):
        raise UserError(f"data._target_: {node['_target_']} is not a LightningDataModule.")
    module.trainer = trainer
    return of_hooks(module, settings, batch_size)


def of_hooks(owner: Any, settings: Settings, batch_size: int | None) -> Loaders:
    """Call Lightning's data hooks, which a data module or the LightningModule itself has."""
    hooks = _DataHooks(owner, batch_size)
    try:
        owner.prepare_data()
        if hooks.has_loader("train"):
            hooks.set_up("fit")
        else:
            owner.setup("fit")
        train = hooks.batches("train", settings.seed)
        val = hooks.batches("val", seed=0)
        if hooks.has_loader("test"):
            hooks.set_up("test")
        test = hooks.batches("test", seed=0)
    except OSError as error:
        raise UserError(f"data: {type(owner).__name__} can't read its files: {error}") from error

    if test is None:
        test = val
    if test is None:
        raise UserError(
            f"data: {type(owner).__name__} has no test_dataloader and no val_dataloader, "
            "so nothing could be scored. Add one."
        )
    return Loaders(train=train, val=val, test=test, module=hooks.datamodule)


class _DataHooks:
    """The object that has the loaders. `datamodule` is None if that is the LightningModule."""

    def __init__(self, owner: Any, batch_size: int | None) -> None:
        from lightning.pytorch import LightningDataModule

        self._owner = owner
        self._batch_size = batch_size
        self.datamodule = None
        if isinstance(owner, LightningDataModule):
            self.datamodule = owner

    def has_loader(self, split: str) -> bool:
        from lightning.pytorch.utilities.model_helpers import is_overridden

        return is_overridden(f"{split}_dataloader", self._owner)

    def set_up(self, stage: str) -> None:
        """Call `setup` under a fixed seed, so that a random split is the same in every run."""
        batches.seed_everything(0)
        self._owner.setup(stage)

    def batches(self, split: str, seed: int) -> Batches | None:
        if not self.has_loader(split):
            return None
        loader = _single_loader(getattr(self._owner, f"{split}_dataloader")(), split)
        if loader is None:
            return None
        return batches.of_loader(loader, seed, self._batch_size)


def _single_loader(loaders: Any, split: str) -> Any:
    """Make one loader of what a hook returned; None if it returned none."""
    if not isinstance(loaders, list | tuple | Mapping):
        return loaders
    if not loaders:
        return None
    if split == "train" or isinstance(loaders, Mapping):
        return _CombinedLoaders(loaders)
    if len(loaders) > 1:
        log.warning("Of the %d %s loaders, the first is scored.", len(loaders), split)
    return loaders[0]


@attrs.frozen(slots=False)
class _CombinedLoaders:
    """Several training loaders at once, as Lightning combines them."""

    loaders: Any

    def __iter__(self) -> Iterator[Any]:
        from lightning.pytorch.utilities import CombinedLoader

        return (batch for batch, _, _ in CombinedLoader(self.loaders, "max_size_cycle"))
