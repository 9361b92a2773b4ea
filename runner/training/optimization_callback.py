"""Drive a compression recipe from a Trainer."""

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
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from runner.compression.attached.edits import Snapshot
from runner.compression.fitting import calibrate
from runner.compression.lifecycle import attach, compress, detach, finalize, set_step
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import Plan, float_in_first_release, make_plan
from runner.compression.recipe.widths import has_slimmer
from runner.compression.slimming.refit import Refit
from runner.compression.tensor.calls import Inputs
from runner.errors import UserError
from runner.workload.lightning.forward_discovery import find_route
from runner.workload.lightning.hooks import keep_layers, replaced
from runner.workload.lightning.transfer import transfer_batch

_CALIBRATION_BATCHES = 16
_SHARDING_STRATEGIES = (FSDPStrategy, DeepSpeedStrategy, ModelParallelStrategy)
_SPAWNS = ("spawn", "fork", "forkserver")
_WEIGHT_AVERAGING = (WeightAveraging, StochasticWeightAveraging)
_NEEDS_LENGTH = "Fine-tuning spreads the recipe's schedule over the fit, so it needs its length."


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

    # From when the module gets its slim shapes until it gets their values.
    _refit: Refit | None = None

    def __init__(
        self,
        config: OptimizationConfig | Mapping[str, Any],
        calibration: Iterable[Inputs] | None = None,
    ) -> None:
        if not isinstance(config, OptimizationConfig):
            config = OptimizationConfig.from_dict(config)
        # Users pickle this callback, so its attributes keep their names.
        self.config = config
        self._trains = bool(config.finetune.epochs or config.finetune.from_start)
        self._calibration = calibration
        self._planned = False
        self._hooks: ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._check_trainer(trainer, stage)
        self._hooks = ExitStack()
        if not self._planned:
            # The layers exist after this hook, and a checkpoint is loaded only later.
            configure_model = self._configure_and_plan(trainer, pl_module)
            self._hooks.enter_context(replaced(pl_module, "configure_model", configure_model))
            return

        self._hooks.enter_context(keep_layers(pl_module))
        if self._trains:
            on_load = partial(self._reattach, pl_module, pl_module.on_load_checkpoint)
            self._hooks.enter_context(replaced(pl_module, "on_load_checkpoint", on_load))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unhook()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._trains:
            return
        if trainer.estimated_stepping_batches == -1:
            raise UserError(
                f"The training loader has no length. {_NEEDS_LENGTH} Give the Trainer max_steps."
            )
        with self._inputs(trainer, pl_module, _first_training_batches) as inputs:
            if self._refit:
                self._refit.run(self._refit.measure(inputs))
                self._refit = None
                _copy_first_rank(trainer, pl_module)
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
            with self._inputs(trainer, pl_module, _first_training_batches) as inputs:
                compress(pl_module, self.config, inputs)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unhook()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, error: Any) -> None:
        self._unhook()

    def _check_trainer(self, trainer: Any, stage: str) -> None:
        if isinstance(trainer.strategy, _SHARDING_STRATEGIES):
            raise UserError("Sharded weights can't be compressed. Use one device or DDP.")
        if has_slimmer(self.config) and getattr(trainer.strategy, "_start_method", None) in _SPAWNS:
            raise UserError("A spawned process can't hand new shapes back. Use strategy=ddp.")
        if not self._trains:
            return
        if any(isinstance(callback, _WEIGHT_AVERAGING) for callback in trainer.callbacks):
            raise UserError("Masks and codes can't be averaged. Remove the weight averaging.")
        if stage == "fit" and trainer.max_epochs == -1 and trainer.max_steps == -1:
            raise UserError(
                f"max_epochs is -1. {_NEEDS_LENGTH} Give the Trainer max_epochs or max_steps."
            )

    def _configure_and_plan(self, trainer: Trainer, module: LightningModule) -> Callable[[], None]:
        """Return a `configure_model` that also checks the recipe, and attaches it if it trains."""
        build_layers = module.configure_model

        def configure_model() -> None:
            build_layers()
            if has_slimmer(self.config):
                plan = self._plan_with_data(trainer, module)
            else:
                plan = self._plan(module)
            if self._trains and plan.slimming and trainer.state.fn != "fit":
                self._attach_for_checkpoint(module, plan)
                return
            if self._trains:
                self._attach(module, plan)
            self._planned = True

        return configure_model

    def _plan(self, module: LightningModule, state: Mapping[str, Any] | None = None) -> Plan:
        # Batches that can be read only once are kept for calibration.
        batches = None if isinstance(self._calibration, Iterator) else self._calibration
        return make_plan(
            module, self.config, has_calibration=True, batches=batches, saved_keys=state
        )

    def _plan_with_data(self, trainer: Trainer, module: LightningModule) -> Plan:
        """Slimming traces the module, and has to before the optimizer takes its parameters."""
        if isinstance(self._calibration, Iterator):
            self._calibration = list(self._calibration)
        with self._inputs(trainer, module, _early_batch) as inputs:
            return make_plan(module, self.config, has_calibration=True, batches=inputs)

    def _attach(self, module: LightningModule, plan: Plan) -> None:
        """Attach the plan. If a checkpoint of the first release follows, attach what fits that."""
        hook = module.on_load_checkpoint

        def on_load_checkpoint(content: Any) -> None:
            self._refit = None
            if float_in_first_release(plan, content["state_dict"]):
                float_module.restore()
                attach(module, self._plan(module, content["state_dict"]))
            hook(content)

        assert self._hooks is not None
        self._hooks.enter_context(replaced(module, "on_load_checkpoint", on_load_checkpoint))
        float_module = Snapshot(module)
        self._refit = attach(module, plan)

    def _attach_for_checkpoint(self, module: LightningModule, plan: Plan) -> None:
        """Outside a fit only a checkpoint can fill slim shapes. Without one, the module stays."""
        hook = module.on_load_checkpoint

        def on_load_checkpoint(content: Any) -> None:
            attach(module, plan)
            self._planned = True
            hook(content)

        assert self._hooks is not None
        self._hooks.enter_context(replaced(module, "on_load_checkpoint", on_load_checkpoint))

    def _reattach(self, module: LightningModule, hook: Callable[[Any], None], content: Any) -> None:
        """Make the weights trainable again while a checkpoint loads.

        A checkpoint from the fit holds trainable stacks, which the fit's end has frozen since.
        """
        detach(module)
        attach(module, self._plan(module, content["state_dict"]))
        hook(content)
        assert self._hooks is not None
        self._hooks.callback(finalize, module)

    def _unhook(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None

    @contextmanager
    def _inputs(
        self, trainer: Trainer, module: LightningModule, read: Callable[[Trainer], list[Any]]
    ) -> Iterator[Iterable[Inputs]]:
        """Yield the calibration inputs, while the module has a `forward` that takes them."""
        if self._calibration is not None:
            yield self._calibration
            return

        batches = read(trainer)
        was_training = {part: part.training for part in module.modules()}
        first_element = itemgetter(0)
        with torch.random.fork_rng(device_type="mps" if module.device.type == "mps" else "cuda"):
            module.eval()
            batches = [_transferred(batch, trainer, module) for batch in batches]
            route = find_route(module, batches[0], first_element)
        inputs = [route.inputs(module, batch, first_element) for batch in batches]
        for part, training in was_training.items():
            part.training = training

        forward = route.forward_override(module) or module.forward
        with replaced(module, "forward", forward):
            yield inputs


def _first_training_batches(trainer: Trainer) -> list[Any]:
    loader = trainer.train_dataloader
    assert loader is not None
    own_batches = list(itertools.islice(loader, _CALIBRATION_BATCHES))
    # Under DDP each process sees other batches, but all must arrive at the same weights.
    return trainer.strategy.broadcast(own_batches)


def _early_batch(trainer: Trainer) -> list[Any]:
    """Read one batch before the Trainer has set up its loaders."""
    loops = (trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    source = next((loop._data_source for loop in loops if loop._data_source.is_defined()), None)
    if source is None:
        raise UserError("Slimming needs a batch to trace. Pass calibration=batches.")
    with torch.random.fork_rng(devices=[]):
        batch, _, _ = next(iter(CombinedLoader(source.dataloader())))
    return [batch]


def _copy_first_rank(trainer: Trainer, module: LightningModule) -> None:
    """DDP made the slim tensors the same in all processes, but not the float ones behind them."""
    if trainer.world_size > 1:
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data.copy_(trainer.strategy.broadcast(tensor.detach().cpu()))


def _transferred(batch: Any, trainer: Any, module: LightningModule) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    return transfer_batch(batch, module.device, trainer.datamodule, module)
