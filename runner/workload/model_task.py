"""Let a function that builds a model say what the model is for."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import attrs
from torch import nn

from runner.compression.tensor.calls import Inputs
from runner.workload.generation import Generation


@attrs.frozen(kw_only=True)
class ModelTask:
    """What a model's own config knows, and its outputs don't show.

    Attributes:
        kind: the name of its objective, such as `embedding`. `objective.kind` overrides it.
        labels: the name of each class.
        complete_inputs: adds to a batch's inputs what the data can't know, such as a decoder's
            tokens. It must give the same for the same inputs, whatever is done to the model.
        answers: gives the columns of `task=predict` for a model and one batch's inputs, with a
            value for each sample, in place of the objective's.
        generation: how it writes text token by token, if it does.
        transcribes: `answers` has a column "text", which is what a clip of speech says.
    """

    kind: str
    labels: tuple[str, ...] | None = None
    complete_inputs: Callable[[Inputs], Inputs] | None = None
    answers: Callable[[nn.Module, Inputs], dict[str, list[Any]]] | None = None
    generation: Generation | None = None
    transcribes: bool = False


_tasks: WeakKeyDictionary[nn.Module, ModelTask] = WeakKeyDictionary()


def set_model_task(model: nn.Module, task: ModelTask) -> None:
    """Record the model's task. `task` must hold no reference to `model`, or it is never freed."""
    _tasks[model] = task


def model_task(model: nn.Module) -> ModelTask | None:
    return _tasks.get(model)
