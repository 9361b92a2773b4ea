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

from . import compensation, feedback, rate, steps
from .fixed_grids import FixedGrid, GridName, fixed_grid
from .observers import MOMENTUM, DynamicInput, RangeRule, StaticInput

Fraction = Annotated[float, Range(0, 1)]
_BIT_PRICE = 0.1
# `range: mse` searches this many weights at a time, and again after this share of fine-tuning.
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
    """Store weights as `scale * (code - zero_point)`, with a scale per tensor, channel or group.

    That grid spans the weights' range. For a `step`, see `steps`; for a `grid`, `fixed_grids`.
    """

    bits: Annotated[int, Range(2, 8)] = 8
    per_channel: bool = True
    group_size: Positive | None = None
    symmetric: bool = True
    range: RangeRule = "minmax"
    algorithm: Literal["round", "gptq", "rate"] = "round"
    learn_scale: bool = False
    activation_bits: Literal[8] | None = None
    dynamic: bool | Literal["token"] = False
    activation_range: RangeRule = "minmax"
    milestones: Milestones = Milestones()
    grid: GridName | None = None
    step: Annotated[float, Range(above=0, below=1000)] | None = None
    bit_price: Annotated[float, Range(0)] = _BIT_PRICE
    penalty: Annotated[float, Range(0)] = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Models pickled by the first release come without the later keys.
        defaults = {field.name: field.default for field in attrs.fields(Quantize)}
        for name, value in (defaults | state).items():
            object.__setattr__(self, name, value)

    def __attrs_post_init__(self) -> None:
        if self.grid == "iq4_nl" and self.bits != 4:
            raise UserError("grid: iq4_nl has 16 levels. Set bits: 4.")
        is_plain = self.symmetric and self.per_channel and self.range == "minmax"
        if self.grid and (self.learn_scale or not is_plain):
            raise UserError(
                f"grid: {self.grid} searches its own scales, for each channel or group. Leave out "
                "symmetric, per_channel, range and learn_scale."
            )
        if self.step is None and (self.algorithm == "rate" or self.penalty):
            raise UserError("algorithm: rate and penalty need a step. Add one, such as step: 0.5.")
        if self.algorithm != "rate" and self.bit_price != _BIT_PRICE:
            raise UserError("bit_price is for algorithm: rate. Add that, or leave it out.")
        is_ranged = not self.symmetric or self.range != "minmax" or self.learn_scale
        if self.step and (is_ranged or self.group_size or self.grid):
            raise UserError(
                f"step: {self.step} sets the scales itself. Leave out symmetric, range, "
                "learn_scale, group_size and grid."
            )
        if self.group_size and not self.per_channel:
            raise UserError("group_size splits a channel, so it needs per_channel: true.")
        if self.dynamic and not self.activation_bits:
            raise UserError(
                f"dynamic: {str(self.dynamic).lower()} applies to activations. "
                "Add activation_bits: 8."
            )

    def needs(self) -> set[Need]:
        needs: set[Need] = set()
        if self.algorithm != "round":
            needs.add("hessian")
        if self.activation_bits and not self.dynamic:
            needs.add("inputs")
        return needs

    def objection(self, layer: Layer) -> str | None:
        if self.dynamic == "token" and "convolution" in layer.kind:
            return "dynamic: token is for linear layers, since a convolution has no tokens"
        # An embedding gets a Hessian from an output layer that is tied to it.
        if self.algorithm == "round" or (self.algorithm == "rate" and layer.kind == "embedding"):
            return None
        return compensation.unsupported_reason(layer, self.algorithm)

    def substitute(self, layer: Layer) -> Self:
        if self.dynamic == "token" and "convolution" in layer.kind:
            whole_batch = attrs.evolve(self, dynamic=True)
            return whole_batch.substitute(layer) if whole_batch.objection(layer) else whole_batch
        return attrs.evolve(self, algorithm="round")

    def shared(self) -> dict[str, Any]:
        frozen_at = self.milestones.freeze_batch_norm
        if frozen_at < 1:
            return {"milestones.freeze_batch_norm": frozen_at}
        return {}

    def active(self, progress: float) -> bool:
        return progress >= self.milestones.quantize

    def observing(self, progress: float) -> bool:
        """Tell whether ranges still follow the weights and inputs at this point of training."""
        return self.milestones.observe <= progress < self.milestones.freeze_ranges

    def freezes_batch_norm(self, progress: float) -> bool:
        return self.milestones.freeze_batch_norm <= progress < 1

    def input_transform(self) -> InputTransform | None:
        if not self.activation_bits:
            return None
        if self.dynamic:
            return DynamicInput(self.active, per_token=self.dynamic == "token")
        return StaticInput(self.activation_range, self.observing, self.active)

    def side_bytes(self, layer: Layer) -> int:
        bits_per_group = 16  # the scale
        if not self.symmetric:
            bits_per_group += self.bits  # the zero point
        groups = math.prod(self._scale_shape(layer))
        return math.ceil(groups * bits_per_group / 8)

    def allocate(self, layer: Layer) -> dict[str, Tensor]:
        shape = self._scale_shape(layer)
        if self.grid:
            return {"scale": torch.ones(shape), "searched": torch.zeros((), dtype=torch.int64)}
        state = {"low": torch.zeros(shape), "high": torch.zeros(shape)}
        if self.learn_scale:
            # A logarithm: one learning rate suits all layers, and decay pulls to the first scale.
            state["log_gain"] = nn.Parameter(torch.zeros(shape))
        if self.range == "mse":
            # The period of fine-tuning in which the ranges were last searched.
            state["searched"] = torch.zeros((), dtype=torch.int64)
        return state

    def fit(self, matrix: Tensor, state: State, evidence: CalibrationStats) -> Tensor:
        hessian = evidence.hessian if self.algorithm != "round" else None
        if self._fixed and hessian is not None:
            group_size = self._group_size(state.layer)
            matrix, scale = self._fixed.gptq(matrix, group_size, hessian, state.mask, evidence.memo)
            state["scale"].copy_(scale)
            return matrix
        if self.step:
            self._set_steps(matrix, state, hessian)
        else:
            self._update_ranges(matrix, state, momentum=1.0)
        if hessian is None:
            return matrix
        grid = self._empty_weight(matrix, state)
        if self.algorithm == "gptq":
            return compensation.gptq(matrix, grid, hessian, state.mask, evidence.memo)
        assert self.step is not None and grid.scale is not None
        levels = rate.round_levels(
            (matrix / grid.scale).contiguous(),
            hessian,
            step=self.step,
            bit_price=self.bit_price,
            max_level=self._max_code // 2,
            mask=state.mask,
            memo=evidence.memo,
        )
        return levels.mul_(grid.scale)

    def update(self, matrix: Tensor, state: State) -> None:
        if self.learn_scale or self.step or not self.observing(state.progress):
            return
        if self.range == "mse" or self.grid:
            period = int(state.progress / _SEARCH_EVERY)
            if period == state["searched"]:
                return
            state["searched"].fill_(period)
        momentum = MOMENTUM if self.range == "moving_average" else 1.0
        self._update_ranges(matrix, state, momentum)

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        packed = self._empty_weight(matrix, state).nearest(matrix)
        return steps.narrowed(packed) if self.step else packed

    def _empty_weight(self, matrix: Tensor, state: State) -> PackedWeight:
        """Return the weight's present grid, as a packed weight without codes."""
        shape = tuple(matrix.shape)
        group_size = self._group_size(state.layer)
        if self._fixed:
            return self._fixed.empty(shape, state["scale"].float().clone(), group_size)
        scale, zero_point = self._current_grid(state)
        return PackedWeight(
            shape=shape,
            bits=self.bits,
            scale=scale.detach(),
            zero_point=zero_point.to(torch.uint8),
            group_size=group_size,
        )

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        """Round `matrix` to the grid, for training.

        Clipped weights get no gradient, and the scale gets that of LSQ (Esser et al., 2020).
        """
        if self.grid:
            return straight_through(matrix, self.encode(matrix.detach(), state).matrix())
        columns = matrix.shape[1]
        scale, zero_point = self._current_grid(state)
        scale = per_column(scale, self.group_size, columns)
        zero_point = per_column(zero_point, self.group_size, columns)
        unrounded = matrix / scale
        if self.penalty:
            unrounded = steps.penalized(unrounded, self.penalty)
        levels = unrounded.detach().round().clamp(-zero_point, self._max_code - zero_point)
        # A margin, so that the largest weight, which sits on the edge of the range, still trains.
        in_range = (unrounded.detach() - levels).abs() < 1
        return straight_through(unrounded * in_range, levels) * scale

    @property
    def _fixed(self) -> FixedGrid | None:
        if self.grid is None:
            return None
        return fixed_grid(self.grid, self.bits)

    @property
    def _max_code(self) -> int:
        return (1 << self.bits) - 1

    def _group_size(self, layer: Layer) -> int | None:
        """Return the columns in a group, or None if a row is not split."""
        if self.group_size and self.group_size < layer.columns:
            return self.group_size
        return None

    def _scale_shape(self, layer: Layer) -> tuple[int, int]:
        """Return the shape of the scales: [rows or 1, groups in a row]."""
        if not self.per_channel:
            return 1, 1
        group_size = self.group_size or layer.columns
        return layer.rows, math.ceil(layer.columns / group_size)

    def _grid_for_range(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point for ranges that include zero."""
        max_code = self._max_code
        if self.symmetric:
            scale = torch.maximum(-low, high) / (max_code // 2)
        else:
            scale = (high - low) / max_code
        is_empty = scale < torch.finfo(torch.float32).tiny
        scale = round_to_fp16(scale.masked_fill(is_empty, 2**-14))
        if self.symmetric:
            zero_point = scale.new_full((1, 1), max_code // 2 + 1)
        else:
            zero_point = (-low / scale).round().clamp(0, max_code)
        return scale, zero_point

    def _current_grid(self, state: State) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point for the ranges in `state`, with any learned gain."""
        scale, zero_point = self._grid_for_range(state["low"].float(), state["high"].float())
        if self.learn_scale:
            gain = state["log_gain"].float().exp()
            learned = scale * gain
            stored = round_to_fp16(scale * gain.detach())
            scale = straight_through(learned, stored)
        return scale, zero_point

    def _set_steps(self, matrix: Tensor, state: State, hessian: Tensor | None) -> None:
        """Give `state` the ranges whose grid has this codec's step."""
        assert self.step is not None
        relevance = None if hessian is None else feedback.input_relevance(hessian).mean(dim=0)
        max_level = self._max_code // 2
        sizes = steps.step_sizes(matrix, self.step, max_level, relevance)
        if not self.per_channel:
            sizes = sizes.amax(dim=0, keepdim=True)
        state["high"].copy_(sizes * max_level)

    def _update_ranges(self, matrix: Tensor, state: State, momentum: float) -> None:
        """Move the ranges in `state` toward those of `matrix`; all the way at a momentum of 1."""
        group_size = self._group_size(state.layer)
        if self._fixed:
            state["scale"].copy_(self._fixed.scales(matrix, group_size))
            return
        shape = self._scale_shape(state.layer)
        columns = matrix.shape[1]
        if group_size and columns % group_size:
            # Zeros change neither the range nor the error, since zero is always on the grid.
            matrix = functional.pad(matrix, (0, -columns % group_size))
        groups = matrix.reshape(math.prod(shape), -1)
        low = groups.amin(dim=1, keepdim=True).clamp(max=0)
        high = groups.amax(dim=1, keepdim=True).clamp(min=0)
        if self.range == "mse":
            groups_at_once = max(1, _SEARCH_VALUES // groups.shape[1])
            for start in range(0, len(groups), groups_at_once):
                chunk = slice(start, start + groups_at_once)
                self._shrink_ranges(groups[chunk], low[chunk], high[chunk])
        for name, seen in (("low", low), ("high", high)):
            bound = state[name]
            bound.lerp_(seen.view(shape).to(bound.dtype), momentum)

    def _shrink_ranges(self, groups: Tensor, low: Tensor, high: Tensor) -> None:
        """Scale each range, in place, by the factor that gives the least squared error.

        `groups` is [groups, weights], and `low` and `high` are [groups, 1].
        """
        if self.bits < 4:
            smallest_factor = 0.15
        elif self.bits < 6:
            smallest_factor = 0.45
        else:
            smallest_factor = 0.8
        best_factor = torch.ones_like(low)
        least_error = torch.full_like(low, math.inf)
        for factor in torch.linspace(1, smallest_factor, 24).tolist():
            scale, zero_point = self._grid_for_range(low * factor, high * factor)
            unrounded = groups / scale
            levels = unrounded.round().clamp_(-zero_point, self._max_code - zero_point)
            error = torch.linalg.vector_norm(levels.sub_(unrounded), dim=1, keepdim=True) * scale
            best_factor.masked_fill_(error < least_error, factor)
            least_error = torch.minimum(error, least_error)
        low *= best_factor
        high *= best_factor
