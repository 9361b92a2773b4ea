"""ResNet-18 (He et al., 2016), with the module names that torchvision's weights use."""

from collections.abc import Sequence

from torch import Tensor, nn

from .arguments import image_shape, output_count, positive_int
from .images import image_batch

# Below this side, the stem's pooling would leave the first stage fewer than 7 pixels across.
_MIN_SIDE_TO_POOL = 28


class BasicBlock(nn.Module):
    """Two 3 by 3 convolutions, whose result is added to the block's input."""

    def __init__(self, incoming: int, outgoing: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(incoming, outgoing, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outgoing)
        self.conv2 = nn.Conv2d(outgoing, outgoing, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outgoing)
        self.downsample = None
        if stride != 1 or incoming != outgoing:
            self.downsample = nn.Sequential(
                nn.Conv2d(incoming, outgoing, 1, stride, bias=False), nn.BatchNorm2d(outgoing)
            )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        residual: Tensor = self.bn2(self.conv2(hidden))
        if self.downsample is not None:
            x = self.downsample(x)
        return (residual + x).relu()


class ResNet18(nn.Module):
    """`width` is the first stage's channels. Images under 28 px skip the stem's pooling.

    No weight's shape depends on the image's size, so torchvision's weights always fit.
    """

    def __init__(self, input_shape: Sequence[int], num_outputs: int, width: int = 64) -> None:
        super().__init__()
        channels, *sides = image_shape(input_shape, "resnet18")
        self.conv1 = nn.Conv2d(
            channels, positive_int(width, "width"), 7, stride=2, padding=3, bias=False
        )
        self.bn1 = nn.BatchNorm2d(width)
        if min(sides) >= _MIN_SIDE_TO_POOL:
            self.maxpool: nn.Module = nn.MaxPool2d(3, stride=2, padding=1)
        else:
            self.maxpool = nn.Identity()
        self.layer1 = _stage(width, width, stride=1)
        self.layer2 = _stage(width, 2 * width, stride=2)
        self.layer3 = _stage(2 * width, 4 * width, stride=2)
        self.layer4 = _stage(4 * width, 8 * width, stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8 * width, output_count(num_outputs))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = image_batch(x, self.training)
        x = self.bn1(self.conv1(x)).relu()
        x = self.maxpool(x)
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        x = self.avgpool(x).flatten(1)
        logits: Tensor = self.fc(x)
        return logits


def _stage(incoming: int, outgoing: int, stride: int) -> nn.Sequential:
    return nn.Sequential(BasicBlock(incoming, outgoing, stride), BasicBlock(outgoing, outgoing, 1))
