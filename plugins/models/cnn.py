"""A small convolutional network."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from .arguments import image_shape, output_count, positive_int, positive_ints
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
        in_channels, height, width = image_shape(input_shape, "cnn")
        for number, out_channels in enumerate(positive_ints(channels, "channels"), start=1):
            self.add_module(
                f"conv{number}", nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
            )
            self.add_module(f"bn{number}", nn.BatchNorm2d(out_channels))
            in_channels = out_channels
        self.windows, self.last_window, pixels = plan_pooling(height, width, len(channels))
        self.fc = nn.Linear(in_channels * pixels, positive_int(hidden, "hidden"))
        self.head = nn.Linear(hidden, output_count(num_outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = image_batch(x, self.training)
        for number, window in enumerate(self.windows, start=1):
            conv = getattr(self, f"conv{number}")
            norm = getattr(self, f"bn{number}")
            x = norm(conv(x)).relu()
            if window > 1:
                x = functional.max_pool2d(x, window)
        if self.last_window != (1, 1):
            x = functional.avg_pool2d(x, self.last_window)
        x = self.fc(x.flatten(1)).relu()
        logits: Tensor = self.head(x)
        return logits
