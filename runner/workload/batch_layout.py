"""Split a batch into the model's inputs and its targets."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import CPU, Inputs
from runner.errors import UserError, suggest
from runner.workload.generation import Generation
from runner.workload.model_task import ModelTask, model_task

if TYPE_CHECKING:
    from runner.workload.lightning.forward_discovery import ForwardRoute

_USUAL_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class BatchLayout:
    """Knows which parts of a batch the model takes. It learns that from the first model built.

    Attributes:
        route: for a LightningModule, how to call it as its own step does; else None.
        task: what the model has declared of itself, if anything.
    """

    def __init__(self, target_key: str | None) -> None:
        self._target_key = target_key
        self._forward_parameters: Mapping[str, inspect.Parameter] = {}
        self.task: ModelTask | None = None
        self.route: ForwardRoute | None = None
        self._probe: Any

    def learn_forward(self, model: nn.Module) -> None:
        """Note the arguments of `forward`, to match them with the keys of a dict batch."""
        self._forward_parameters = inspect.signature(model.forward).parameters
        # The first model's functions stay, with all that they have remembered.
        self.task = self.task or model_task(model)

    @property
    def generation(self) -> Generation | None:
        return self.task.generation if self.task else None

    def learn_route(self, probe: nn.Module, batch: Any) -> None:
        """Watch a LightningModule's step. That may leave traces in `probe`, so set it aside."""
        from runner.workload.lightning.forward_discovery import find_route

        self._probe = probe.eval()
        self.route = find_route(probe, batch, self._own_inputs)

    def follow(self, model: nn.Module) -> None:
        """Give the probe the model's weights: a step may use them before it calls the network."""
        if self.route is None:
            return
        wanted = self._probe.state_dict()
        fitting = {
            key: tensor
            for key, tensor in model.state_dict().items()
            if isinstance(tensor, Tensor)
            and tensor.shape == getattr(wanted.get(key), "shape", None)
        }
        self._probe.load_state_dict(fitting, strict=False)

    @property
    def runs_whole_step(self) -> bool:
        """Whether the model can only be called through its step, which also computes its loss."""
        return self.route is not None and self.route.kind == "step"

    def require_forward(self, purpose: str) -> None:
        if self.runs_whole_step:
            raise UserError(
                f"model: {purpose} needs a forward that computes what the module's step does. "
                "Write one, and call it as self(x) in the step."
            )

    def inputs(self, batch: Any, device: torch.device = CPU) -> Inputs:
        """Return what `forward` receives for a batch that has been transferred to `device`."""
        if self.route is None:
            return self._own_inputs(batch)
        if self.route.entry_module is not None and self._probe.device != device:
            self._probe.to(device)  # Its step may use buffers before it calls the network.
        return self.route.inputs(self._probe, batch, self._own_inputs)

    def split(self, batch: Any) -> tuple[Inputs, Any]:
        """Return the inputs as the batch holds them, and the targets; None if it has none."""
        inputs, targets = self._split_as_given(batch)
        if self.task is not None and self.task.complete_inputs is not None:
            inputs = self.task.complete_inputs(inputs)
        return inputs, targets

    def _split_as_given(self, batch: Any) -> tuple[Inputs, Any]:
        if isinstance(batch, Tensor):
            return batch, None
        if isinstance(batch, Mapping):
            key = self._find_target_key(batch)
            inputs = {name: value for name, value in batch.items() if name != key}
            return self._matched_to_forward(inputs), batch.get(key)
        if not isinstance(batch, list | tuple) or not batch:
            raise UserError(
                "data: a batch must be a tensor, (inputs, targets), (input, input, ..., targets) "
                "or a dict. For anything else, write the steps in a LightningModule."
            )
        if len(batch) > 2:
            return tuple(batch[:-1]), batch[-1]
        targets = batch[1] if len(batch) == 2 else None
        if isinstance(batch[0], Mapping):
            return self._matched_to_forward(batch[0]), targets
        return batch[0], targets

    def _find_target_key(self, batch: Mapping[str, Any]) -> str | None:
        if not self._target_key:
            return next((key for key in _USUAL_TARGET_KEYS if key in batch), None)
        if self._target_key not in batch:
            raise UserError(
                "objective.target: name the key of a batch that holds its targets."
                f"{suggest(self._target_key, batch)}"
            )
        return self._target_key

    def _own_inputs(self, batch: Any) -> Inputs:
        return self.split(batch)[0]

    def _matched_to_forward(self, inputs: Mapping[str, Any]) -> Inputs:
        """Pass by name what `forward` names, and with `**kwargs` every other tensor too."""
        parameters = self._forward_parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if any(name in parameters for name in inputs):
            return {
                name: value
                for name, value in inputs.items()
                if name in parameters or (takes_any and isinstance(value, Tensor))
            }
        if takes_any or not parameters:
            return dict(inputs)

        # No name matches, so `forward` takes the only tensor, or else the whole dict.
        tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
        if len(tensors) == 1:
            return tensors[0]
        return (dict(inputs),)
