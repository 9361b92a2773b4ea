"""List the widths that each group of channels may get, with the divergence of each.

Ranking the channels predicts the error at every width. Probes, as many as the model's size
allows, turn those errors into divergences: the model runs with that group narrowed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import attrs
import numpy as np
from torch import nn

from runner.compression.methods import Slimmer
from runner.compression.slimming.groups import Group
from runner.compression.slimming.refit import slimmed_copy
from runner.compression.slimming.statistics import ChannelStats
from runner.console.progress import track
from runner.search.cache import MeasurementCache
from runner.search.divergence import FloatReference
from runner.search.probes import FLOPS_IN_ALL, ProbeData, count_flops, held_out_batches

# The shares of a group that may stay: sixteenths, and finer steps where little is left.
_SHARES = (1 / 64, 1 / 32, 3 / 32, 5 / 32, *(count / 16 for count in range(1, 16)))
# The whole model's errors at which groups are probed, the most telling first.
_PROBED_ERRORS = (0.05, 0.01, 0.2)
_WIDE = 32
# Where groups can't have probes of their own, the model gets this many in all.
_BANDS = 6
# A probe refits on all calibration batches, so it can afford this share of them to be judged on.
_HELD_OUT_SHARE = 0.25
# No channel goes for nothing, so that the most exact recipe is always the float model.
_LEAST_ERROR = 1e-9


@attrs.frozen(kw_only=True)
class Width:
    """One width of a group. `probed`: its divergence is from a run of the model."""

    width: int
    divergence: float
    probed: bool = False


def possible_widths(group: Group, slimmer: Slimmer) -> list[int]:
    """List, from the narrowest up, the widths below the group's own that kernels like."""
    step = group.step(slimmer.multiple)
    widths = {max(round(share * group.width / step), 1) * step for share in _SHARES}
    return sorted(width for width in widths if width < group.width)


class WidthProber:
    """Measures only what the cache lacks. `stats` is called if a group must be ranked or probed."""

    def __init__(
        self,
        model: nn.Module,
        slimmer: Slimmer,
        stats: Callable[[], ChannelStats],
        data: ProbeData,
        cache: MeasurementCache,
    ) -> None:
        self._model = model
        self._slimmer = slimmer
        self._stats = stats
        self._data = data
        self._cache = cache

    def measure(self, groups: Sequence[Group]) -> list[list[Width]]:
        """Return each group's widths, from the narrowest up to its own."""
        if not groups:
            return []
        errors = {group.name: self._errors(group) for group in groups}
        targets = [error / len(groups) for error in _PROBED_ERRORS]
        probe_count = self._probe_count(len(groups))

        shared_ratios = dict.fromkeys(errors, 1.0)
        if probe_count == 0:
            shared_ratios = self._shared_ratios(errors, targets[0])

        table = []
        for index, group in track(enumerate(groups), "Probing widths", len(groups)):
            own = errors[group.name]
            later = _barely_narrowed(groups[index + 1 :])
            probes: dict[int, float] = {}
            for target in targets[: min(probe_count, len(own))]:
                unprobed = {width: error for width, error in own.items() if width not in probes}
                width = _nearest(unprobed, target)
                probes[width] = self._probe({group.name: width, **later})
            table.append([*_corrected(own, probes, shared_ratios[group.name]), _whole(group)])
        return table

    def _shared_ratios(
        self, errors: Mapping[str, Mapping[int, float]], target: float
    ) -> dict[str, float]:
        """Probe bands of neighbouring groups, and give each group its band's ratio to the error.

        One ratio would not do for all. A network's last stage has few positions to learn from, and
        its errors add up in the pooling: in ResNet-50 its ratio is 100 times that of the others.
        """
        ratios: dict[str, float] = {}
        bands = np.array_split(list(errors), min(_BANDS, len(errors)))
        for band in track(bands, "Probing bands of layers"):
            widths = {name: _nearest(errors[name], target) for name in band.tolist()}
            predicted = sum(errors[name][width] for name, width in widths.items())
            ratios |= dict.fromkeys(widths, self._probe(widths) / predicted)
        return ratios

    def _errors(self, group: Group) -> dict[int, float]:
        """Return the predicted error at each possible width."""
        widths = possible_widths(group, self._slimmer)

        def rank() -> list[float]:
            return self._stats().rankings[group.name].errors[widths].tolist()

        errors = self._cache.get_or_measure(
            ["errors", repr(self._slimmer), group.name, widths], rank
        )
        return {
            width: max(error, 0.0) + _LEAST_ERROR * (1 - width / group.width)
            for width, error in zip(widths, errors, strict=True)
        }

    def _probe_count(self, group_count: int) -> int:
        """Count the probes that each group gets. Each refits on all the calibration batches."""
        return int(FLOPS_IN_ALL / (self._batch_flops * self._data.calibration.count * group_count))

    def _probe(self, widths: Mapping[str, int]) -> float:
        key = ["widths", repr(self._slimmer), widths]
        divergence = self._cache.get_or_measure(key, partial(self._divergence, widths))
        # A probe of zero means that the main output does not depend on these channels.
        return max(float(divergence), _LEAST_ERROR)

    def _divergence(self, widths: Mapping[str, int]) -> float:
        return self._reference.divergence(slimmed_copy(self._model, self._stats(), widths))

    @cached_property
    def _batch_flops(self) -> int:
        return count_flops(self._model, next(iter(self._data.calibration)))

    @cached_property
    def _reference(self) -> FloatReference:
        least = int(_HELD_OUT_SHARE * self._data.calibration.count)
        batches = held_out_batches(self._data, self._batch_flops, least)
        return FloatReference(self._model, batches, self._data.outputs)


def _barely_narrowed(groups: Sequence[Group]) -> dict[str, int]:
    """Take one channel from each wide group, which costs next to nothing.

    Its readers are then refitted, as they are in most recipes, and make up for much of an earlier
    group's error. Without that, a probe overstates the first layers' errors several times.
    """
    return {group.name: group.width - 1 for group in groups if group.width >= _WIDE}


def _whole(group: Group) -> Width:
    return Width(width=group.width, divergence=0.0)


def _nearest(errors: Mapping[int, float], target: float) -> int:
    """Pick the width whose error is nearest to `target`, as a ratio."""
    return min(errors, key=lambda width: abs(np.log(errors[width] / target)))


def _corrected(
    errors: Mapping[int, float], probes: Mapping[int, float], shared_ratio: float
) -> list[Width]:
    """Scale each error by the ratio of probe to error, interpolated between the probes."""
    log_errors = np.log(list(errors.values()))
    log_ratios = np.full(len(errors), np.log(shared_ratio))
    if probes:
        known = sorted((errors[width], probe / errors[width]) for width, probe in probes.items())
        log_ratios = np.interp(log_errors, *np.log(known).T)
    # Narrower is never better, whatever the noise of a probe says.
    divergences = np.maximum.accumulate(np.exp(log_errors + log_ratios)[::-1])[::-1]
    return [
        Width(width=width, divergence=float(divergence), probed=width in probes)
        for width, divergence in zip(errors, divergences, strict=True)
    ]
