"""Measure what each form of a layer adds to the model's divergence, and predict its time.

Rounding to a step adds noise of `step**2 / 12` to each value, which its squared gradient weighs.
"""

import attrs
import torch
from torch import Tensor

from runner.plugin_api import (
    Allowance,
    Option,
    PackedInput,
    State,
    Trial,
    input_grid,
    token_scales,
)

from . import pairs
from .tuned_input import TunedInput

# Smoothing divides each input channel by this power of its largest value, and multiplies the
# weight's column by it (SmoothQuant, Xiao et al., 2023). Leaving the weights out of the factor
# lets layers with one input share its quantization.
_STRENGTHS = (0.0, 0.25, 0.5, 0.75)
# A static range may end at these shares of the largest value.
_RANGE_SHARES = (1.0, 0.8, 0.64, 0.5, 0.4, 0.32, 0.25)
# For inputs around zero, after GELU or SiLU, and after ReLU.
_TOKEN_ZERO_POINTS = (128, 64, 24, 0)

# onnxruntime's times in float multiply-adds, on AVX2: for each integer multiply-add, and for each
# pass over a value of the input or output.
_INTEGER_TIME = 0.5
_PASS_TIME = 8.0
_TOKEN_INPUT_PASSES = 3
_TOKEN_OUTPUT_PASSES = 2
# onnxruntime's integer convolution is no faster on so few channels, as in an image's first layer.
_FEW_CHANNELS = 4


@attrs.define(eq=False)
class _Form:
    """One form of a layer, with the divergence that rounding its input has added so far."""

    input: PackedInput | None
    range_share: float = 1.0
    input_divergence: float = 0.0


class _Smoothing:
    """The forms of a layer at one strength of smoothing."""

    def __init__(self, strength: float, matrix: Tensor, state: State, bounds: Tensor | None):
        self.strength = strength
        self.column_scale = matrix.new_ones(matrix.shape[1])
        if strength:
            assert bounds is not None
            self.column_scale = _column_scale(bounds, strength)
            bounds = bounds * self.column_scale
        self.forms = [_Form(None)]
        self._static: list[tuple[_Form, float, float]] = []
        self._token: list[_Form] = []
        if bounds is not None:
            self._add_quantized_forms(bounds, per_token=state.layer.kind != "convolution")

        smoothed = matrix / self.column_scale
        scales = [pairs.row_scales(smoothed, state.layer, is_paired=on) for on in (False, True)]
        self._noise = torch.cat(scales, dim=1).square() / 12
        # With a float input, and with a quantized one, which needs pairs that can't saturate.
        self._weight_divergence = matrix.new_zeros(2)

    def _add_quantized_forms(self, bounds: Tensor, *, per_token: bool) -> None:
        low = float(bounds[0].min())
        high = float(bounds[1].max())
        for share in _RANGE_SHARES:
            limit = share * max(-low, high)
            ends = torch.tensor([max(low, -limit), min(high, limit)])
            scale, zero_point = input_grid(ends[0], ends[1])
            packed = PackedInput(kind="static", scale=float(scale), zero_point=int(zero_point))
            form = _Form(packed, share)
            self._static.append((form, float(ends[0]), float(ends[1])))
            self.forms.append(form)
        for zero_code in _TOKEN_ZERO_POINTS:
            if per_token and (zero_code > 0 or low == 0):
                packed = PackedInput(kind="token", zero_point=zero_code)
                self._token.append(_Form(packed))
        self.forms += self._token

    def add_call(self, x: Tensor, gradient: Tensor, squares: Tensor) -> None:
        """All are [positions, channels]. `squares` has the squared gradients of rounded values."""
        if not self._static:
            return
        if self.strength:
            x = x * self.column_scale
            sensitivity = squares @ self.column_scale**-2
        else:
            sensitivity = squares.sum(dim=1)
        lows = x.amin(dim=1, keepdim=True)
        highs = x.amax(dim=1, keepdim=True)
        for form in self._token:
            assert form.input is not None
            steps = token_scales(torch.cat([lows, highs], dim=1), form.input.zero_point)
            form.input_divergence += float(sensitivity @ steps[:, 0].square()) / 12

        _, narrowest_low, narrowest_high = self._static[-1]
        rows, columns = ((x < narrowest_low) | (x > narrowest_high)).nonzero().T
        outliers = x[rows, columns]
        slopes = gradient[rows, columns]
        if self.strength:
            slopes /= self.column_scale[columns]
        total = float(sensitivity.sum())
        for form, low, high in self._static:
            assert form.input is not None
            effects = slopes * (outliers - outliers.clamp(low, high))
            # Unlike rounding errors, those of clipping may all push the outputs one way.
            clipping = max(float(effects.square().sum()), float(effects.sum().square()))
            form.input_divergence += total * form.input.scale**2 / 12 + clipping

    def safest(self) -> _Form:
        """Return the quantized form that can clip least, or else the float one."""
        if self._token:
            return self._token[0]
        if self._static:
            return self._static[0][0]
        return self.forms[0]

    def add_weight_gradient(self, squares: Tensor) -> None:
        self._weight_divergence += (squares @ self.column_scale.square()) @ self._noise

    def divergence(self, form: _Form) -> float:
        return form.input_divergence + float(self._weight_divergence[int(form.input is not None)])


class LayerTrial(Trial):
    """Offers a weight in 16 bits, and in 8 bits with each smoothing and each form of input."""

    def __init__(self, matrix: Tensor, state: State, allowance: Allowance) -> None:
        self.allowance = allowance
        self._state = state
        self._is_convolution = state.layer.kind == "convolution"
        self._inputs = 0
        self._outputs = 0
        self._has_gradient = False

        bounds = _quantizable_bounds(state)
        strengths: tuple[float, ...] = _STRENGTHS[:1]
        if bounds is not None and not self._is_convolution:
            strengths = _STRENGTHS
        self._smoothings = [_Smoothing(one, matrix, state, bounds) for one in strengths]

    def add_call(self, x: Tensor, gradient: Tensor, outputs: int) -> None:
        self._inputs += x.numel()
        self._outputs += outputs
        x = x.reshape(-1, x.shape[-1])
        gradient = gradient.reshape(x.shape)
        squares = gradient.square().mul_(x != 0)  # Zero is on every grid.
        for smoothing in self._smoothings:
            smoothing.add_call(x, gradient, squares)

    def add_weight_gradient(self, gradient: Tensor) -> None:
        squares = gradient.square()
        if 0 < float(squares.sum()) < float("inf"):
            self._has_gradient = True
            for smoothing in self._smoothings:
                smoothing.add_weight_gradient(squares)

    def options(self) -> list[Option]:
        layer = self._state.layer
        weights = layer.rows * layer.columns
        float_time = float(self._outputs * layer.columns)
        if not self._has_gradient:
            return [Option(divergence=0.0, time=float_time, bytes=weights)]

        options = [Option(divergence=0.0, time=float_time, bytes=2 * weights)]
        for smoothing, form in self._candidates():
            option = Option(
                divergence=smoothing.divergence(form),
                time=self._time(smoothing, form),
                bytes=weights,
            )
            options.append(option)
        return options

    def adopt(self, index: int) -> None:
        state = self._state
        state["is_measured"].fill_(self._has_gradient)
        if self._has_gradient:
            if index == 0:
                state["is_wide"].fill_(True)
                return
            index -= 1
        smoothing, form = self._candidates()[index]
        state["smoothing"].fill_(smoothing.strength)
        state["range_percent"].fill_(round(100 * form.range_share))
        state["column_scale"].copy_(smoothing.column_scale)
        TunedInput.store(state, form.input)

    def _candidates(self) -> list[tuple[_Smoothing, _Form]]:
        """List the 8-bit forms. Without measurements, only the one that is safest as a rule."""
        if not self._has_gradient:
            smoothing = self._smoothings[len(self._smoothings) // 2]
            return [(smoothing, smoothing.safest())]
        candidates = []
        for smoothing in self._smoothings:
            for form in smoothing.forms:
                # A plain weight with a float input gets MatMulNBits, which rounds the input
                # after all, and is slower than float on many tokens.
                is_plain = form.input is None and not smoothing.strength
                if not is_plain or len(self._smoothings) == 1:
                    candidates.append((smoothing, form))
        return candidates

    def _time(self, smoothing: _Smoothing, form: _Form) -> float:
        products = self._outputs * self._state.layer.columns
        if form.input is None:
            return float(products)
        if self._is_convolution:
            return _INTEGER_TIME * products  # Its input is the codes of the one before it.
        passes = self._inputs
        if smoothing.strength:
            passes += self._inputs
        if form.input.kind == "token":
            passes += _TOKEN_INPUT_PASSES * self._inputs + _TOKEN_OUTPUT_PASSES * self._outputs
        return _INTEGER_TIME * products + _PASS_TIME * passes


def _quantizable_bounds(state: State) -> Tensor | None:
    """Return the bounds of all the weight's inputs, or None if no integer kernel would pay."""
    layer = state.layer
    inputs = [one for one in state.transforms if isinstance(one, TunedInput)]
    seen = [one.bounds for one in inputs if one.bounds is not None]
    if not seen or layer.kind == "transposed convolution":
        return None
    # One channel in each group is a depthwise convolution, unless the input has no other.
    if layer.kind == "convolution" and 1 < layer.shape[1] <= _FEW_CHANNELS:
        return None
    stacked = torch.stack(seen)
    return torch.stack([stacked[:, 0].amin(dim=0), stacked[:, 1].amax(dim=0)])


def _column_scale(bounds: Tensor, strength: float) -> Tensor:
    """Return a factor for each input channel that is exact in both 16-bit types."""
    largest = bounds.abs().amax(dim=0)
    if not largest.any():
        return torch.ones_like(largest)
    typical = largest[largest > 0].median()
    # A channel that was quiet in calibration may not stay so.
    ratio = (largest / typical).clamp(0.5, 2**12)
    return ratio.pow(-strength).bfloat16().float()
