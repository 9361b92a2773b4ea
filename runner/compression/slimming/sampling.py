"""Sample what one layer reads and writes in the float model, most where it matters most."""

import zlib

import attrs
import torch
from torch import Tensor, nn

from runner.compression.slimming.aftermath import aftermath_of
from runner.compression.slimming.matrices import LayerMatrix
from runner.compression.slimming.moments import Moments
from runner.compression.slimming.replay import Replay
from runner.errors import UserError

# A layer gets this many samples for each column, or as many as give this many targets, up to
# the most. The cost of its Hessian grows with the samples, and the memory with the targets.
_SAMPLES_PER_COLUMN = 8
_TARGETS = 2**22
_MOST_SAMPLES = 2**15
_GRADIENT_SAMPLES = 2**12
# The share of the gradients' covariance that gives way to its diagonal, as it is a noisy estimate.
_SHRINKAGE = 0.3


@attrs.frozen(eq=False)
class CallSamples:
    """From one call of a layer.

    Attributes:
        positions: into `LayerMatrix.by_position`.
        weights: how much each counts.
        targets: [positions, outputs, taps], what the layer gave there, with its bias.
        skip_gain: [outputs]. The targets also hold this many times the skip connection.
    """

    positions: Tensor
    weights: Tensor
    targets: Tensor
    skip_gain: Tensor | None


@attrs.frozen(eq=False)
class SeenCall:
    """A call of a layer whose gradient is still to come."""

    x: Tensor
    skip: Tensor | None
    skip_gain: Tensor | None
    output_shape: tuple[int, ...]
    real: Tensor | None


class LayerSampler:
    """Collects the samples of one layer, and the moments of its inputs and of its gradients."""

    def __init__(self, name: str, module: nn.Module, batch_count: int) -> None:
        self._name = name
        self._layer = LayerMatrix(module)
        self._matrix = self._layer.matrix()
        self._bias = module._parameters["bias"]
        self._batch_count = batch_count
        # Its own numbers, so that its samples don't depend on which other layers are measured.
        self._generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        self._gradients: Tensor | None = None
        self.moments = Moments()
        self.has_offset = False

    def see(self, replay: Replay) -> SeenCall:
        """Keep what is needed of the call that the replay is about to make."""
        layer = self._layer
        x = replay[replay.step.inputs[0]].detach()
        if not x.isfinite().all():
            raise UserError(
                f'calibration: the input of "{self._name}" holds NaN or infinity. '
                "Check the batches and the weights."
            )
        after = aftermath_of(replay.trace, replay.position, layer.channel_axis)
        self.has_offset = not layer.is_transposed and bool(self._bias is not None or after.norm)
        skip = None
        gain = None
        if after.skip is not None and not layer.is_transposed:
            skip = replay[after.skip].detach().clone()  # The sum may be written into it.
            gain = self._matrix.new_ones(layer.outputs) * after.skip_gain(replay)
        real = None
        if layer.channel_axis == -1:
            real = replay.trace.padding.real_positions(x)
        return SeenCall(x, skip, gain, replay.step.outputs[0].shape, real)

    @torch.no_grad()
    def sample(self, call: SeenCall, gradient: Tensor | None) -> CallSamples:
        """Take samples of a call. Without a `gradient` of its output, all positions count alike."""
        layer = self._layer
        shape = layer.position_shape(call.x.shape if layer.is_transposed else call.output_shape)
        importance = self._matrix.new_ones(shape)
        if gradient is not None:
            gradients = layer.by_position(gradient).float().nan_to_num(0, 0, 0)
            norms = gradients.norm(dim=1)
            self._add_gradients(gradients, norms)
            if not layer.is_transposed:
                importance = _evened_out(norms.reshape(shape), call.real)
        if call.real is not None:
            importance = importance * call.real
        wanted = max(_SAMPLES_PER_COLUMN * layer.columns, _TARGETS // (layer.outputs * layer.taps))
        positions, weights = self._draw(importance.flatten(), min(wanted, _MOST_SAMPLES))

        rows = layer.rows(call.x, positions)
        self.moments.add(weights, rows)
        targets = (rows @ self._matrix.mT).transpose(0, 1)
        targets = targets.reshape(len(positions), layer.outputs, layer.taps)
        if self._bias is not None and not layer.is_transposed:
            targets += self._bias[:, None]
        if call.skip is not None and call.skip_gain is not None:
            targets += (layer.by_position(call.skip)[positions] * call.skip_gain)[..., None]
        return CallSamples(positions, weights, targets, call.skip_gain)

    def _draw(self, importance: Tensor, total: int) -> tuple[Tensor, Tensor]:
        """Draw this batch's share of `total` positions, with weights that undo the odds."""
        quota = total / self._batch_count
        odds = importance > 0
        if odds.sum() > quota:
            odds = (importance * quota / importance.sum()).clamp(max=1)
        chance = torch.rand(len(importance), generator=self._generator).to(importance.device)
        (positions,) = (chance < odds).nonzero(as_tuple=True)
        return positions, importance[positions] / odds[positions]

    def _add_gradients(self, gradients: Tensor, norms: Tensor) -> None:
        positions, weights = self._draw(norms.square(), _GRADIENT_SAMPLES)
        rows = gradients[positions] * (weights.sqrt() / norms[positions])[:, None]
        rows = rows.unflatten(1, (self._layer.groups, -1)).transpose(0, 1)
        products = rows.mT @ rows
        self._gradients = products if self._gradients is None else products + self._gradients

    def hessian(self) -> Tensor:
        """Return the damped [groups, columns, columns] mean product of the layer's inputs."""
        if not self.moments.total:
            identity = torch.eye(self._layer.columns, device=self._matrix.device)
            return identity.expand(self._layer.groups, -1, -1)
        hessian = self.moments.product("x", centred=self.has_offset)
        hessian.diagonal(dim1=1, dim2=2).add_(self.moments.ridge(hessian))
        return hessian

    def weighted_matrix(self) -> Tensor:
        """Return the matrix with its rows mixed, so that its squared error is the model's."""
        if self._gradients is None or not self._gradients.any():
            return self._matrix
        diagonal = self._gradients.diagonal(dim1=1, dim2=2)
        floor = _SHRINKAGE * (diagonal + 0.01 * diagonal.mean())
        covariance = (1 - _SHRINKAGE) * self._gradients + torch.diag_embed(floor)
        root = torch.linalg.cholesky(covariance, upper=True)
        by_output = self._matrix.reshape(len(root), root.shape[1], -1)
        weighted: Tensor = (root @ by_output).reshape(self._matrix.shape)
        return weighted


def _evened_out(importance: Tensor, real: Tensor | None) -> Tensor:
    """Give each sample's positions a mean of 1, as its random gradient has a random length."""
    if importance.dim() < 2:
        return torch.ones_like(importance)
    counted = torch.ones_like(importance) if real is None else real.float()
    axes = tuple(range(1, importance.dim()))
    means = (importance * counted).sum(axes, keepdim=True) / counted.sum(axes, keepdim=True)
    return torch.where(means > 0, importance / means, 1.0)
