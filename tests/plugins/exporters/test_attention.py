"""Attention loses the steps that change nothing, and keeps the others."""

from collections import Counter

import onnx
import torch
from torch import nn
from torch.nn import functional as F

from runner_plugins.exporters.onnx import OnnxExporter


class ThreeMasks(nn.Module):
    def forward(self, x):
        nothing_hidden = torch.ones(1, 1, 5, 5, dtype=torch.bool).expand(x.shape[0], 1, 5, 5)
        from_data = (x[:, :1, None, :, 0] > 0) | torch.eye(5, dtype=torch.bool)
        masked = [F.scaled_dot_product_attention(x, x, x, m) for m in (nothing_hidden, from_data)]
        # The user's own guard, for rows that are all -inf.
        scores = x + torch.where(x[..., :1] > 0, 0.0, -torch.inf)
        weights = scores.softmax(-1)
        return *masked, torch.where(weights.isnan(), 0.0, weights)


def test_only_idle_masks_and_guards_go(path):
    x = torch.randn(6, 2, 5, 4)
    exporter = OnnxExporter()
    exporter.export(ThreeMasks(), x[:2], [], path)
    torch.testing.assert_close(exporter.open(path, 1)(x), list(ThreeMasks()(x)))
    operators = Counter(node.op_type for node in onnx.load(path).graph.node)
    assert (operators["Softmax"], operators["Add"], operators["IsNaN"]) == (3, 2, 1)
