"""A float network laid out for binarization (Courbariaux et al., 2016)."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from .arguments import image_shape, output_count, positive_int, positive_ints
from .images import image_batch, plan_pooling


class ImageBatch(nn.Module):
    """Applies `image_batch` as the first step of an `nn.Sequential`."""

    def forward(self, x: Tensor) -> Tensor:
        return image_batch(x, self.training)


def binary_cnn(
    input_shape: Sequence[int],
    num_outputs: int,
    channels: Sequence[int] = (64, 64, 128),
    hidden: int = 256,
) -> nn.Sequential:
    """Chain blocks of `convN`, `poolN` and `bnN`, then `fc` and `head`, so kernels can fuse them.

    Every layer but `conv1` and `head` is meant to be binarized. Its input comes from a batch norm
    through a hard tanh, which keeps the sign: after a ReLU every sign would be +1. Pooling comes
    before the batch norm, because the maximum of several signs is nearly always +1 too.
    """
    in_channels, height, width = image_shape(input_shape, "binary_cnn")
    channels = positive_ints(channels, "channels")
    windows, last_window, pixels = plan_pooling(height, width, len(channels))

    layers: OrderedDict[str, nn.Module] = OrderedDict(input=ImageBatch())
    for number, (out_channels, window) in enumerate(zip(channels, windows, strict=True), start=1):
        layers[f"conv{number}"] = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        if window > 1:
            layers[f"pool{number}"] = nn.MaxPool2d(window)
        if number == len(channels) and last_window != (1, 1):
            layers["average"] = nn.AvgPool2d(last_window)
        layers[f"bn{number}"] = nn.BatchNorm2d(out_channels)
        layers[f"clip{number}"] = nn.Hardtanh()
        in_channels = out_channels

    layers["flatten"] = nn.Flatten()
    layers["fc"] = nn.Linear(in_channels * pixels, positive_int(hidden, "hidden"), bias=False)
    layers["fc_bn"] = nn.BatchNorm1d(hidden)
    layers["relu"] = nn.ReLU()
    layers["head"] = nn.Linear(hidden, output_count(num_outputs))
    return nn.Sequential(layers)
