"""A float network laid out for binarization (Courbariaux et al., 2016)."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from .arguments import image_shape, size, sizes
from .images import image_batch, plan_pooling


class ImageBatch(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return image_batch(x, self.training)


def binary_cnn(
    input_shape: Sequence[int],
    num_outputs: int,
    channels: Sequence[int] = (64, 64, 128),
    hidden: int = 256,
) -> nn.Sequential:
    """Blocks `convN`, `poolN`, `bnN`, then `fc` and `head`, as a plain chain that kernels can fuse.

    Every layer but `conv1` and `head` is meant to be binarized. Its input comes from a batch norm
    through a hard tanh, which keeps the sign: after a ReLU every sign would be +1. Pooling comes
    before the batch norm, because the maximum of several signs is nearly always +1 too.
    """
    incoming, height, width = image_shape(input_shape, "binary_cnn")
    channels = sizes(channels, "channels")
    windows, last_window, pixels = plan_pooling(height, width, len(channels))
    layers: OrderedDict[str, nn.Module] = OrderedDict(input=ImageBatch())
    for number, (outgoing, window) in enumerate(zip(channels, windows, strict=True), start=1):
        layers[f"conv{number}"] = nn.Conv2d(incoming, outgoing, 3, 1, 1, bias=False)
        if window > 1:
            layers[f"pool{number}"] = nn.MaxPool2d(window)
        if number == len(channels) and last_window != (1, 1):
            layers["average"] = nn.AvgPool2d(last_window)
        layers[f"bn{number}"] = nn.BatchNorm2d(outgoing)
        layers[f"clip{number}"] = nn.Hardtanh()
        incoming = outgoing
    layers["flatten"] = nn.Flatten()
    layers["fc"] = nn.Linear(incoming * pixels, size(hidden, "hidden"), bias=False)
    layers["fc_bn"] = nn.BatchNorm1d(hidden)
    layers["relu"] = nn.ReLU()
    layers["head"] = nn.Linear(hidden, size(num_outputs, "num_outputs"))
    return nn.Sequential(layers)
