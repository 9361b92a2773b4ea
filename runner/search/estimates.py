"""Estimate what a rule does to one weight, without running the model.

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
from runner.compression.tensor.on_demand import loaded
from runner.compression.tensor.packed import PackedWeight, to_matrix
from runner.search.divergence import Curvature

# A larger weight is judged on a sample of its rows.
_SAMPLE_VALUES = 2**17
_MIN_SAMPLE_ROWS = 32
# What the manifest spends on a packed weight, besides its data.
_RECORD_BYTES = 110


def codec_of(rule: ModuleOptimizationConfig) -> Codec | None:
    return next((method for method in rule.methods.values() if isinstance(method, Codec)), None)


def pruner_of(rule: ModuleOptimizationConfig) -> Pruner | None:
    return next((method for method in rule.methods.values() if isinstance(method, Pruner)), None)


@attrs.define(eq=False, slots=False)
class CalibratedWeight:
    """One weight, and what calibration has shown of it.

    Attributes:
        stats: from the calibration batches, for methods to fit on.
        held_out_hessian: from other batches. On its own batches a fitted method looks better than
            it is. It may lie on disk.
    """

    parameter: nn.Parameter
    layer: Layer
    curvature: Curvature | None
    stats: CalibrationStats
    held_out_hessian: Tensor | None

    def estimate(self, rule: ModuleOptimizationConfig) -> tuple[int, float]:
        """Estimate bytes and divergence. Without a curvature, the latter only serves to rank."""
        rows, importance = self._sample
        matrix = self._matrix[rows].float()
        packed = self._packed(rule, matrix)
        row_errors = self._row_errors(packed.matrix() - matrix)
        divergence = float(row_errors.flatten() @ importance) / 2
        size = stored_bytes(packed) * self.layer.rows // len(rows) + _RECORD_BYTES
        return size, max(divergence, 0.0)

    def _row_errors(self, error: Tensor) -> Tensor:
        """Average each row's squared error, weighted by the best that is known of the inputs."""
        if self.held_out_hessian is not None:
            hessian = loaded(self.held_out_hessian)
            grouped = error.view(len(hessian), -1, self.layer.columns)
            traces = hessian.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
            return ((grouped @ hessian) * grouped).sum(dim=2) / traces.clamp(min=1e-30)
        if self.curvature:
            column_shares = self.curvature.columns / self.curvature.columns.sum()
            return error.square() @ column_shares
        return error.square().mean(dim=1)

    def compressed(self, rule: ModuleOptimizationConfig) -> tuple[int, Tensor]:
        """Compress a copy of the whole weight, and return its bytes and its values."""
        packed = self._packed(rule, self._matrix)
        packed = attrs.evolve(packed, shape=self.layer.shape, axis=self.layer.axis)
        return stored_bytes(packed) + _RECORD_BYTES, packed.dequantize().to(self.parameter.dtype)

    @property
    def _matrix(self) -> Tensor:
        return to_matrix(self.parameter.detach(), self.layer.axis)

    def _packed(self, rule: ModuleOptimizationConfig, matrix: Tensor) -> PackedWeight:
        """Fit `rule` to these rows of the weight, and pack them."""
        layer = self.layer
        shape = (len(matrix), layer.columns // layer.kernel_size, *layer.kernel_shape)
        pruner = pruner_of(rule)
        sparsity = pruner.sparsity if pruner else 0.0
        stack = Stack(Layer(layer.kind, shape), pruner, codec_of(rule)).to(matrix.device)
        # Fitting adjusts the weight in place.
        values = matrix.reshape(shape).clone(memory_format=torch.contiguous_format)
        stack.fit(values, 1.0, sparsity, self.stats)
        return stack.pack(values)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Some rows, and the importance of all the rows that each one stands for."""
        matrix = self._matrix
        count = max(_SAMPLE_VALUES // self.layer.columns, _MIN_SAMPLE_ROWS)
        importance = self._row_importance(matrix)
        # A grouped convolution needs all its rows, to pair each with its group's Hessian.
        is_grouped = self.held_out_hessian is not None and len(self.held_out_hessian) > 1
        if len(matrix) <= count or is_grouped:
            return torch.arange(len(matrix), device=matrix.device), importance
        # Half of the draws go by importance: a few rows can decide, such as frequent tokens'.
        shares = 1 / len(matrix) + importance / importance.sum()
        chances = (count / 2 * shares).clamp(max=1)
        # The rows with the extreme values set the range of a whole tensor.
        extreme_rows = torch.stack([matrix.amax(dim=1).argmax(), matrix.amin(dim=1).argmin()])
        chances[extreme_rows] = 1
        # Take a row wherever the rounded running sum of the chances goes up. MPS has no float64.
        steps = (chances.cpu().double().cumsum(dim=0) + 0.5).floor()
        rows = steps.diff(prepend=steps.new_zeros(1)).nonzero()[:, 0].to(matrix.device)
        return rows, (importance / chances)[rows]

    def _row_importance(self, matrix: Tensor) -> Tensor:
        """Return the rows' curvature, or else equal values that make the error a relative one."""
        if self.curvature:
            return self.curvature.rows
        mean_square = float(matrix.float().square().mean()) or 1.0
        return torch.full((len(matrix),), 1 / (mean_square * len(matrix)), device=matrix.device)
