"""A user's runtime whose time is known: it grows with the weights, and integer layers are quick."""

import torch
from formats import Pair
from torch import nn

from runner.plugin_api import compressed_weights


class Clocked(Pair):
    def __init__(self, integer_share=0.4):
        super().__init__()
        self.integer_share = integer_share

    def export(self, model, example, calibration, path, signature=None):
        report = super().export(model, example, calibration, path, signature)
        integer = {weight.name for weight in compressed_weights(model) if weight.input}
        work = sum(
            layer.weight.numel() * (self.integer_share if name in integer else 1)
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear)
        )
        path.write_text(str(int(100 + work / 4)))
        return report

    def open(self, path, threads):
        session = super().open(path, threads)
        # The file has its count only after `Pair` has checked it.
        session.steps = bytes(int(path.read_text()) if path.read_text().isdigit() else 0)
        return session

    def bind(self, session, inputs):
        return lambda: max(session.steps)


class ThroughNumpy(nn.Module):
    """Neither a trace nor an export can follow it."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 32)
        self.last = nn.Linear(32, 3)

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.last(hidden - torch.from_numpy(hidden.detach().numpy().mean(1, keepdims=True)))
