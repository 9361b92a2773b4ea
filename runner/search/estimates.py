"""What a rule does to one weight, told without running the model.

The divergence is taken to second order, with the curvature factored into one number for each
output and the covariance of the inputs (as in K-FAC; Martens and Grosse, 2015).
"""

from functools import cached_property

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.stack import Stack
from runner.compression.format.file import stored_bytes
from runner.compression.methods import CalibrationStats, Codec, Pruner
from runner.compression.recipe.config import ModuleOptimizationConfig
from runner.compression.tensor.layers import Layer
from runner.compression.tensor.packed import PackedWeight, to_matrix
from runner.search.divergence import Curvature

# A larger weight is judged on a sample of its rows.
_SAMPLE_VALUES, _SAMPLE_ROWS = 2**17, 32
# What the manifest spends on a packed weight, besides its data.
_RECORD_BYTES = 110


def codec_of(rule: ModuleOptimizationConfig) -> Codec | None:
    return next((method for method in rule.methods.values() if isinstance(method, Codec)), None)


@attrs.define(eq=False, slots=False)
class Weight:
    """One weight, and what calibration has shown of it.

    Attributes:
        evidence: from the calibration batches, for methods to fit on.
        hessian: from other batches. On its own batches a fitted method looks better than it is.
    """

    parameter: nn.Parameter
    layer: Layer
    curvature: Curvature | None
    evidence: CalibrationStats
    hessian: Tensor | None

    def estimate(self, rule: ModuleOptimizationConfig) -> tuple[int, float]:
        """Bytes and divergence. Without a curvature, the divergence is only good for ranking."""
        rows, importance = self._sample
        matrix = self._matrix[rows].float()
        packed = self._packed(rule, matrix)
        error = packed.matrix() - matrix
        if self.hessian is not None:
            grouped = error.view(len(self.hessian), -1, self.layer.columns)
            traces = self.hessian.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
            by_row = ((grouped @ self.hessian) * grouped).sum(dim=2) / traces.clamp(min=1e-30)
        elif self.curvature:
            by_row = error.square() @ (self.curvature.columns / self.curvature.columns.sum())
        else:
            by_row = error.square().mean(dim=1)
        size = stored_bytes(packed) * self.layer.rows // len(rows) + _RECORD_BYTES
        return size, max(float(by_row.flatten() @ importance) / 2, 0.0)

    def compressed(self, rule: ModuleOptimizationConfig) -> tuple[int, Tensor]:
        """The bytes and the values of the whole weight under `rule`."""
        packed = self._packed(rule, self._matrix.clone())
        packed = attrs.evolve(packed, shape=self.layer.shape, axis=self.layer.axis)
        return stored_bytes(packed) + _RECORD_BYTES, packed.dequantize().to(self.parameter.dtype)

    @property
    def _matrix(self) -> Tensor:
        return to_matrix(self.parameter.detach(), self.layer.axis)

    def _packed(self, rule: ModuleOptimizationConfig, matrix: Tensor) -> PackedWeight:
        layer = self.layer
        shape = (len(matrix), layer.columns // layer.kernel_size, *layer.shape[2:])
        pruner = next((m for m in rule.methods.values() if isinstance(m, Pruner)), None)
        stack = Stack(Layer(layer.kind, shape), pruner, codec_of(rule))
        # Fitting adjusts the weight in place.
        values = matrix.reshape(shape).clone(memory_format=torch.contiguous_format)
        stack.fit(values, 1.0, pruner.sparsity if pruner else 0.0, self.evidence)
        return stack.pack(values)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Some rows, and the importance of all the rows that each one stands for."""
        matrix, count = self._matrix, max(_SAMPLE_VALUES // self.layer.columns, _SAMPLE_ROWS)
        importance = self.curvature.rows if self.curvature else None
        if importance is None:
            energy = float(matrix.float().square().mean()) or 1.0
            importance = torch.full((len(matrix),), 1 / (energy * len(matrix)))
        if len(matrix) <= count or (self.hessian is not None and len(self.hessian) > 1):
            return torch.arange(len(matrix)), importance
        # Half of the draws go by importance: a few rows can decide, such as frequent tokens'.
        chances = (count / 2 * (1 / len(matrix) + importance / importance.sum())).clamp(max=1)
        # The rows with the extreme values set the range of a whole tensor.
        chances[torch.stack([matrix.amax(dim=1).argmax(), matrix.amin(dim=1).argmin()])] = 1
        steps = (chances.double().cumsum(dim=0) + 0.5).floor()
        rows = steps.diff(prepend=steps.new_zeros(1)).nonzero()[:, 0]
        return rows, (importance / chances)[rows]
