"""Affine integer quantization, after training or during it."""

import math
from typing import Annotated, Any, Literal, Self

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.plugin_api import (
    CalibrationStats,
    Codec,
    InputTransform,
    Layer,
    Need,
    PackedWeight,
    Positive,
    Range,
    State,
    UserError,
    per_column,
    round_to_fp16,
    straight_through,
)

from . import compensation
from .observers import MOMENTUM, DynamicInput, RangeRule, StaticInput

Fraction = Annotated[float, Range(0, 1)]
_SEARCH_VALUES = 2**18
_SEARCH_EVERY = 0.02


@attrs.frozen(kw_only=True)
class Milestones:
    """When each phase of quantization-aware training begins, as a fraction of its steps."""

    observe: Fraction = 0.0
    quantize: Fraction = 0.0
    freeze_ranges: Fraction = 1.0
    freeze_batch_norm: Fraction = 1.0

    def __attrs_post_init__(self) -> None:
        if not self.observe <= self.quantize <= self.freeze_ranges:
            raise UserError(
                f"observe ({self.observe}), quantize ({self.quantize}) and freeze_ranges "
                f"({self.freeze_ranges}) must come in this order."
            )


@attrs.frozen(kw_only=True)
class Quantize(Codec):
    """`scale * (code - zero_point)`, with a scale per tensor, output channel or group."""

    bits: Annotated[int, Range(2, 8)] = 8
    per_channel: bool = True
    group_size: Positive | None = None
    symmetric: bool = True
    range: RangeRule = "minmax"
    algorithm: Literal["round", "gptq"] = "round"
    learn_scale: bool = False
    activation_bits: Literal[8] | None = None
    dynamic: bool = False
    activation_range: RangeRule = "minmax"
    milestones: Milestones = Milestones()

    def __attrs_post_init__(self) -> None:
        if self.group_size and not self.per_channel:
            raise UserError("group_size splits a channel, so it needs per_channel: true.")
        if self.dynamic and not self.activation_bits:
            raise UserError("dynamic: true applies to activations. Add activation_bits: 8.")

    def needs(self) -> set[Need]:
        wanted: dict[Need, bool] = {
            "hessian": self.algorithm == "gptq",
            "inputs": bool(self.activation_bits) and not self.dynamic,
        }
        return {need for need, needed in wanted.items() if needed}

    def objection(self, layer: Layer) -> str | None:
        return compensation.objection(layer, "gptq") if self.algorithm == "gptq" else None

    def substitute(self, layer: Layer) -> Self:
        return attrs.evolve(self, algorithm="round")

    def shared(self) -> dict[str, Any]:
        frozen_at = self.milestones.freeze_batch_norm
        return {"milestones.freeze_batch_norm": frozen_at} if frozen_at < 1 else {}

    def active(self, progress: float) -> bool:
        return progress >= self.milestones.quantize

    def observing(self, progress: float) -> bool:
        return self.milestones.observe <= progress < self.milestones.freeze_ranges

    def freezes_batch_norm(self, progress: float) -> bool:
        return self.milestones.freeze_batch_norm <= progress < 1

    def input_transform(self) -> InputTransform | None:
        if not self.activation_bits:
            return None
        if self.dynamic:
            return DynamicInput(self.active)
        return StaticInput(self.activation_range, self.observing, self.active)

    def side_bytes(self, layer: Layer) -> int:
        bits = 16 if self.symmetric else 16 + self.bits
        return math.ceil(math.prod(self._grid_shape(layer)) * bits / 8)

    def allocate(self, layer: Layer) -> dict[str, Tensor]:
        shape = self._grid_shape(layer)
        state = {"low": torch.zeros(shape), "high": torch.zeros(shape)}
        if self.learn_scale:
            # A logarithm: one learning rate suits all layers, and decay pulls to the first scale.
            state["log_gain"] = nn.Parameter(torch.zeros(shape))
        if self.range == "mse":
            state["searched"] = torch.zeros((), dtype=torch.int64)
        return state

    def fit(self, matrix: Tensor, state: State, evidence: CalibrationStats) -> Tensor:
        self._observe(matrix, state, 1.0)
        if self.algorithm == "gptq" and evidence.hessian is not None:
            return self._gptq(matrix, state, evidence.hessian, evidence.memo)
        return matrix

    def update(self, matrix: Tensor, state: State) -> None:
        if self.learn_scale or not self.observing(state.progress):
            return
        if self.range == "mse":
            if (period := int(state.progress / _SEARCH_EVERY)) == state["searched"]:
                return
            state["searched"].fill_(period)
        self._observe(matrix, state, MOMENTUM if self.range == "moving_average" else 1.0)

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        scale, zero_point = self._state_grid(state)
        grid = PackedWeight(
            shape=tuple(matrix.shape),
            bits=self.bits,
            scale=scale.detach(),
            zero_point=zero_point.to(torch.uint8),
            group_size=self._group_size(state.layer),
        )
        return grid.nearest(matrix)

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        """Clipped weights get no gradient, and the scale gets that of LSQ (Esser et al., 2020)."""
        scale, zero_point = (
            per_column(part, self.group_size, matrix.shape[1]) for part in self._state_grid(state)
        )
        exact = matrix / scale
        levels = exact.detach().round().clamp(-zero_point, 2**self.bits - 1 - zero_point)
        # A margin, so that the largest weight, which sits on the edge of the range, still trains.
        inside = (exact.detach() - levels).abs() < 1
        return straight_through(exact * inside, levels) * scale

    def _group_size(self, layer: Layer) -> int | None:
        return self.group_size if self.group_size and self.group_size < layer.columns else None

    def _grid_shape(self, layer: Layer) -> tuple[int, int]:
        groups = -(-layer.columns // (self.group_size or layer.columns))
        return layer.rows if self.per_channel else 1, groups

    def _grid(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Scale and zero point for a range that includes zero."""
        top = 2**self.bits - 1
        scale = torch.maximum(-low, high) / (top // 2) if self.symmetric else (high - low) / top
        scale = round_to_fp16(scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 2**-14))
        if self.symmetric:
            return scale, scale.new_full((1, 1), top // 2 + 1)
        return scale, (-low / scale).round().clamp(0, top)

    def _state_grid(self, state: State) -> tuple[Tensor, Tensor]:
        scale, zero_point = self._grid(state["low"].float(), state["high"].float())
        if self.learn_scale:
            gain = state["log_gain"].float().exp()
            scale = straight_through(scale * gain, round_to_fp16(scale * gain.detach()))
        return scale, zero_point

    def _observe(self, matrix: Tensor, state: State, momentum: float) -> None:
        size = self._group_size(state.layer)
        rows, count = self._grid_shape(state.layer)
        if size and matrix.shape[1] % size:
            # Zeros change neither the range nor the error, since zero is always on the grid.
            matrix = functional.pad(matrix, (0, -matrix.shape[1] % size))
        groups = matrix.reshape(rows * count, -1)
        low, high = groups.amin(dim=1, keepdim=True), groups.amax(dim=1, keepdim=True)
        low, high = low.clamp(max=0), high.clamp(min=0)
        if self.range == "mse":
            step = max(1, _SEARCH_VALUES // groups.shape[1])
            for part in zip(groups.split(step), low.split(step), high.split(step), strict=True):
                self._shrink(*part)
        for name, seen in (("low", low), ("high", high)):
            state[name].lerp_(seen.view(rows, count).to(state[name].dtype), momentum)

    def _shrink(self, groups: Tensor, low: Tensor, high: Tensor) -> None:
        """Scale each range, in place, by the factor that gives the least squared error."""
        best, least = torch.ones_like(low), torch.full_like(low, math.inf)
        floor = 0.15 if self.bits < 4 else 0.45 if self.bits < 6 else 0.8
        for factor in torch.linspace(1, floor, 24).tolist():
            scale, zero_point = self._grid(low * factor, high * factor)
            exact = groups / scale
            levels = exact.round().clamp_(-zero_point, 2**self.bits - 1 - zero_point)
            error = torch.linalg.vector_norm(levels.sub_(exact), dim=1, keepdim=True) * scale
            best.masked_fill_(error < least, factor)
            least = torch.minimum(error, least)
        low *= best
        high *= best

    def _gptq(
        self, matrix: Tensor, state: State, hessian: Tensor, memo: dict[str, Tensor]
    ) -> Tensor:
        """The grid is fixed first, so that the columns with the largest inputs can go first."""
        order = hessian.diagonal(dim1=1, dim2=2).sum(dim=0).argsort(descending=True, stable=True)
        if "gptq" not in memo:
            memo["gptq"] = compensation.inverse_factor(hessian[:, order[:, None], order])
        factor = memo["gptq"]
        scale, zero_point = self._state_grid(state)
        scales = scale.T.contiguous()
        lowest = -zero_point.expand_as(scale).T.contiguous()
        highest = lowest + (2**self.bits - 1)
        columns = order.tolist()

        def settle(index: int, block: Tensor) -> Tensor:
            group = columns[index] // (self.group_size or len(columns))
            levels = (block[0] / scales[group]).round_().clamp_(lowest[group], highest[group])
            if state.mask is not None:
                levels *= state.mask[:, columns[index]]
            return levels.mul_(scales[group])

        return compensation.compensate(matrix[:, order], factor, settle)[:, order.argsort()]
