"""Predict a file's time from the work of its layers, and learn from each file that is timed.

An export takes seconds, so a search can time only a few files. A layer's time is taken to be a
sum over five kinds of work, each at a price. The prices start at typical values, and move as far
as the timed files demand: together if that explains them, otherwise by form and by layer.
"""

import math
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The kinds of work, and their typical prices in milliseconds on one core, in float.
# Kernels make a tile of outputs at a time, and a tile that is not full saves only part of its time.
WORK = ("calls", "multiplications", "multiplications in whole tiles", "weights", "activations")
_FLOAT_PRICES = np.array([1.5e-3, 1.3e-8, 1.2e-8, 1.5e-7, 4e-7])
# What a file takes whatever its layers do.
_FIXED_MS = 8e-3

# How far the logarithm of each factor is expected to be from zero.
_MACHINE_SPREAD = 3.0
_FIXED_SPREAD = 1.0
_PRICE_SPREAD = 0.6
_FORM_SPREAD = 0.5
_LAYER_SPREAD = 0.25
# No race is trusted more than this, as a share of its result.
_LEAST_ERROR = 0.01


@attrs.frozen
class Form:
    """How a layer computes. Layers of equal form share their prices.

    Attributes:
        bits: of a stored weight.
        integer: the inputs are quantized too, so the products can be of integers.
    """

    name: str = "float"
    bits: int = 32
    integer: bool = False
    has_kernel: bool = True

    def without_kernel(self) -> "Form":
        """Return the form of such a layer where the runtime computes it in float after all."""
        return Form(self.name, has_kernel=False)

    def typical_prices(self) -> Floats:
        """Fewer bits are read faster. Integers multiply faster, but must be converted first."""
        reading = min(1.5 * self.bits / 32, 1.0)
        factors = [1.0, 1.0, 1.0, reading, 1.0]
        if self.integer:
            factors = [3.0, 0.6, 0.6, reading, 2.5]
        prices: Floats = _FLOAT_PRICES * np.array(factors)
        return prices


FLOAT = Form()


@attrs.frozen(eq=False)
class Work:
    """What one file computes: `amounts` [layers, kinds of work], and each layer's form."""

    amounts: Floats
    forms: tuple[Form, ...]


@attrs.frozen
class TimedFile:
    """`error` is the standard error of `ms`, as a share of it."""

    work: Work
    ms: float
    error: float = 0.0


class CostModel:
    """The most likely prices, given some timed files."""

    def __init__(self, files: Sequence[TimedFile]) -> None:
        self.files = tuple(files)
        timed_forms = dict.fromkeys(form for file in files for form in file.work.forms)
        compressed = [form for form in timed_forms if form != FLOAT]
        self._form_rows = {form: row for row, form in enumerate(compressed)}
        self._spreads = np.concatenate(
            [
                [_MACHINE_SPREAD, _FIXED_SPREAD],
                np.full(len(WORK), _PRICE_SPREAD),
                np.full(len(WORK) * len(compressed), _FORM_SPREAD),
                np.full(len(files[0].work.forms), _LAYER_SPREAD),
            ]
        )
        self._fit()

    def with_file(self, file: TimedFile) -> "CostModel":
        return CostModel([*self.files, file])

    def layer_ms(self, layer: int, amounts: Floats, form: Form) -> float:
        """Predict the time of one layer, from its own amounts of work."""
        return float(amounts @ self._prices(form) * self._layer_factors[layer])

    def ms(self, work: Work) -> float:
        """Predict the time of the whole file."""
        prices = np.array([self._prices(form) for form in work.forms])
        return self._fixed_ms + float((work.amounts * prices).sum(axis=1) @ self._layer_factors)

    def _prices(self, form: Form) -> Floats:
        if form not in self._known_prices:
            prices = form.typical_prices() * self._price_factors
            if form in self._form_rows:
                prices *= self._form_factors[self._form_rows[form]]
            self._known_prices[form] = prices
        return self._known_prices[form]

    def _adopt(self, deviations: Floats) -> None:
        """Set all factors from their logarithms, which are in units of their spreads."""
        machine, fixed, *others = np.exp(deviations * self._spreads)
        ends = np.cumsum([len(WORK), len(WORK) * len(self._form_rows)])
        price_factors, form_factors, self._layer_factors = np.split(np.array(others), ends)
        self._fixed_ms = float(_FIXED_MS * machine * fixed)
        self._price_factors = machine * price_factors
        self._form_factors = form_factors.reshape(-1, len(WORK))
        self._known_prices: dict[Form, Floats] = {}

    def _fit(self) -> None:
        from scipy import optimize

        def residuals(deviations: Floats) -> Floats:
            self._adopt(deviations)
            misses = [
                math.log(self.ms(file.work) / file.ms) / max(file.error, _LEAST_ERROR)
                for file in self.files
            ]
            return np.concatenate([misses, deviations])

        solution = optimize.least_squares(residuals, np.zeros(len(self._spreads)), ftol=1e-4)
        self._adopt(solution.x)
