"""A small convolutional network."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from .arguments import image_shape, size, sizes
from .images import image_batch, plan_pooling


class CNN(nn.Module):
    """A block `convN`, `bnN`, ReLU, pooling for each entry of `channels`, then `fc` and `head`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        channels: Sequence[int] = (16, 32, 64),
        hidden: int = 128,
    ) -> None:
        super().__init__()
        incoming, height, width = image_shape(input_shape, "cnn")
        for number, outgoing in enumerate(sizes(channels, "channels"), start=1):
            self.add_module(f"conv{number}", nn.Conv2d(incoming, outgoing, 3, 1, 1, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outgoing))
            incoming = outgoing
        self.windows, self.last_window, pixels = plan_pooling(height, width, len(channels))
        self.fc = nn.Linear(incoming * pixels, size(hidden, "hidden"))
        self.head = nn.Linear(hidden, size(num_outputs, "num_outputs"))

    def forward(self, x: Tensor) -> Tensor:
        x = image_batch(x, self.training)
        for number, window in enumerate(self.windows, start=1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x)).relu()
            if window > 1:
                x = functional.max_pool2d(x, window)
        if self.last_window != (1, 1):
            x = functional.avg_pool2d(x, self.last_window)
        logits: Tensor = self.head(self.fc(x.flatten(1)).relu())
        return logits
