"""A multilayer perceptron."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from .arguments import size, sizes


class MLP(nn.Module):
    """Layers `fc1`, `fc2`, ... of the widths in `hidden`, then `head`. Inputs are flattened."""

    def __init__(
        self, input_shape: Sequence[int], num_outputs: int, hidden: Sequence[int] = (300, 100)
    ) -> None:
        super().__init__()
        width = math.prod(sizes(input_shape, "input_shape"))
        for number, units in enumerate(sizes(hidden, "hidden"), start=1):
            self.add_module(f"fc{number}", nn.Linear(width, units))
            width = units
        self.depth = len(hidden)
        self.head = nn.Linear(width, size(num_outputs, "num_outputs"))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1) if x.is_floating_point() else x.flatten(1).float()
        for number in range(1, self.depth + 1):
            x = getattr(self, f"fc{number}")(x).relu()
        logits: Tensor = self.head(x)
        return logits
