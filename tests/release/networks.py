"""The networks in tests/samples/pickles-1. The samples fit exactly these, so none may change."""

from torch import nn

from runner_plugins.models.binary_cnn import binary_cnn
from runner_plugins.models.cnn import CNN
from runner_plugins.models.mlp import MLP


def mixed():
    """A layer for each way to compress, and so for each kernel but the binary one."""
    linears = [nn.Linear(16, 16) for _ in range(5)]
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), *linears)


def binary():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.Linear(16, 8),
    )


def language():
    """An embedding and a head that are tied, around attention."""
    embedding, head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
    head.weight = embedding.weight
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(embedding, block, head)


NETWORKS = {
    "mixed": mixed,
    "binary": binary,
    "language": language,
    "mlp": lambda: MLP((1, 4, 4), 3, hidden=[4]),
    "cnn": lambda: CNN((1, 4, 4), 3, channels=[2], hidden=4),
    "binary_cnn": lambda: binary_cnn((1, 4, 4), 3, channels=[2, 2], hidden=4),
}
