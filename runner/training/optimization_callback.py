"""Driving a compression recipe from a Trainer."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn

from runner.compression.lifecycle import attach, calibrate, compress, detach, finalize, set_step
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import make_plan
from runner.compression.tensor.calls import Inputs
from runner.errors import UserError
from runner.workload.lightning.forward_discovery import find_route
from runner.workload.lightning.hooks import layers_kept, replaced

_CALIBRATION_BATCHES = 16


class RecipeSteps(Callback):
    """Moves a recipe's schedules along. `progress` gives the steps done and the steps in all."""

    def __init__(self, network: nn.Module, progress: Callable[[Trainer], tuple[int, int]]) -> None:
        self._network = network
        self._progress = progress

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        set_step(self._network, *self._progress(trainer))


class OptimizationCallback(Callback):
    """Compresses a LightningModule, in place, inside a Trainer of your own.

    If the config has `finetune.epochs` or `finetune.from_start`, the whole fit trains with the
    recipe. Otherwise the module trains in float, and is compressed when the fit ends. Either way
    `runner.save` can write it afterwards.

    Args:
        calibration: inputs of the module's `forward`; by default from the first training batches.
    """

    def __init__(
        self,
        config: OptimizationConfig | Mapping[str, Any],
        calibration: Iterable[Inputs] | None = None,
    ) -> None:
        self.config = (
            config
            if isinstance(config, OptimizationConfig)
            else OptimizationConfig.from_dict(config)
        )
        self._trains = bool(self.config.finetune.epochs or self.config.finetune.from_start)
        self._calibration = calibration
        self._planned = False
        self._hooks: ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy):
            raise UserError("Sharded weights can't be compressed. Use one device or DDP.")
        averaging = (WeightAveraging, StochasticWeightAveraging)
        if self._trains and any(isinstance(c, averaging) for c in trainer.callbacks):  # type: ignore[attr-defined]
            raise UserError("Masks and codes can't be averaged. Remove the weight averaging.")
        self._hooks = ExitStack()
        if self._planned:
            self._hooks.enter_context(layers_kept(pl_module))
            if self._trains:
                hook = partial(self._reattach, pl_module, pl_module.on_load_checkpoint)
                self._hooks.enter_context(replaced(pl_module, "on_load_checkpoint", hook))
            return
        build = pl_module.configure_model

        def configure_model() -> None:
            build()
            plan = make_plan(pl_module, self.config, has_calibration=True)
            if self._trains:
                attach(pl_module, plan)
            self._planned = True

        # The layers exist after this hook, and a checkpoint is loaded only later.
        self._hooks.enter_context(replaced(pl_module, "configure_model", configure_model))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trains:
            with self._inputs(trainer, pl_module) as inputs:
                calibrate(pl_module, inputs, training=True)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._trains:
            set_step(pl_module, trainer.global_step, int(trainer.estimated_stepping_batches))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trains:
            finalize(pl_module)
        else:
            with self._inputs(trainer, pl_module) as inputs:
                compress(pl_module, self.config, inputs)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unhook()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, error: Any) -> None:
        self._unhook()

    def _reattach(self, module: LightningModule, hook: Callable[[Any], None], content: Any) -> None:
        """A checkpoint from the fit holds trainable stacks, which its end has frozen since."""
        detach(module)
        attach(module, make_plan(module, self.config, has_calibration=True))
        hook(content)
        assert self._hooks is not None
        self._hooks.callback(finalize, module)

    def _unhook(self) -> None:
        if self._hooks:
            self._hooks.close()
        self._hooks = None

    @contextmanager
    def _inputs(self, trainer: Trainer, module: LightningModule) -> Iterator[Iterable[Inputs]]:
        """The calibration inputs, while the module has a `forward` that takes them."""
        if self._calibration is not None:
            yield self._calibration
            return
        first = itertools.islice(trainer.train_dataloader or (), _CALIBRATION_BATCHES)
        # Under DDP each process sees other batches, but all must arrive at the same weights.
        batches = [
            module.transfer_batch_to_device(batch, module.device, 0)
            for batch in trainer.strategy.broadcast(list(first))
        ]
        modes = {part: part.training for part in module.modules()}
        with torch.random.fork_rng():
            feed = find_route(module.eval(), batches[0], itemgetter(0))
        inputs = [feed.inputs(module, batch, itemgetter(0)) for batch in batches]
        for part, mode in modes.items():
            part.training = mode
        with replaced(module, "forward", feed.stand_in(module) or module.forward):
            yield inputs
