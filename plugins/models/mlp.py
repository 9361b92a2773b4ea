"""A multilayer perceptron."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from runner.plugin_api import UserError

from .arguments import output_count, positive_ints


class MLP(nn.Module):
    """Layers `fc1`, `fc2`, ... of the widths in `hidden`, then `head`. Inputs are flattened.

    With `target_scale`, a mean and a deviation for each output, `head` learns values near 1 while
    the model answers in the targets' own units, however large they are.
    """

    target_scale: Tensor | None

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        hidden: Sequence[int] = (300, 100),
        target_scale: Sequence[Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        width = math.prod(positive_ints(input_shape, "input_shape"))
        for number, units in enumerate(positive_ints(hidden, "hidden"), start=1):
            self.add_module(f"fc{number}", nn.Linear(width, units))
            width = units
        self.depth = len(hidden)
        self.head = nn.Linear(width, output_count(num_outputs))

        scale = None
        if target_scale:
            scale = torch.tensor(target_scale, dtype=torch.float32)
        if scale is not None and scale.shape != (num_outputs, 2):
            raise UserError(
                f"model.target_scale={target_scale}: needs [mean, deviation] for each of the "
                f"{num_outputs} outputs, or [] for none."
            )
        self.register_buffer("target_scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        if not x.is_floating_point():
            x = x.float()
        for number in range(1, self.depth + 1):
            layer = getattr(self, f"fc{number}")
            x = layer(x).relu()
        outputs: Tensor = self.head(x)
        if self.target_scale is None:
            return outputs
        scaled = outputs * self.target_scale[:, 1]  # the deviation
        return scaled + self.target_scale[:, 0]  # the mean
