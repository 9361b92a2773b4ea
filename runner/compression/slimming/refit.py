"""Keep the chosen channels, and refit each layer that lost inputs to what the float model gave.

Layers are refitted in the order in which they run, each on the inputs that the slimmed model gives
it, so each also makes up for the errors before it. One that adds to a residual stream aims at the
float model's sum.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from runner.compression.attached.edits import apply_edits
from runner.compression.attached.report import own_tensors
from runner.compression.attached.resizing import replace_tensor
from runner.compression.methods import Slimmer
from runner.compression.slimming.aftermath import aftermath_of
from runner.compression.slimming.groups import Channels, Sized, Widths
from runner.compression.slimming.matrices import LayerMatrix
from runner.compression.slimming.moments import Moments
from runner.compression.slimming.replay import LayerCall, Replay, with_traces
from runner.compression.slimming.sampling import CallSamples
from runner.compression.slimming.statistics import ChannelStats, measure_channels
from runner.compression.slimming.trace import Key
from runner.compression.tensor.calls import Inputs
from runner.console.progress import track

M = TypeVar("M", bound=nn.Module)


@attrs.frozen(eq=False)
class Slimming:
    """The groups that get narrower, by name: their widths, and the methods that rank them."""

    channels: Channels
    widths: Widths
    slimmers: Mapping[str, Slimmer]


def resized_copy(model: M, channels: Channels, widths: Widths) -> M:
    """Return a copy with these widths, whose weights are good for timing only."""
    resized = copy.deepcopy(model)
    apply_edits(resized, channels.edits(widths))
    return resized


def slimmed_copy(model: M, stats: ChannelStats, widths: Widths) -> M:
    """Return a copy with these widths, refitted. `stats` must be of this float model."""
    slimmed = copy.deepcopy(model)
    Refit(slimmed, Slimming(stats.channels, widths, {})).run(stats)
    return slimmed


class Refit:
    """Making one gives the model its slim shapes, and `run` then fills in the values.

    In between, an optimizer can take the new parameters, or a checkpoint can fill them instead.
    """

    def __init__(self, model: nn.Module, slimming: Slimming) -> None:
        self._model = model
        self._slimming = slimming
        self._readers = slimming.channels.readers(slimming.widths)
        edits = slimming.channels.edits(slimming.widths)
        self._float_tensors: dict[Key, Tensor] = {}
        self._float_sizes: dict[Key, Any] = {}
        for name, (edit,) in edits.items():
            module = model.get_submodule(name)
            self._float_tensors |= {(name, own): own_tensors(module)[own] for own in edit.tensors}
            self._float_sizes |= {(name, own): vars(module)[own] for own in edit.attributes}
        apply_edits(model, edits)

        # The refit writes into these too, and a `Snapshot` must still hold the float model.
        for name, module in model.named_modules():
            if name in self._readers and module._parameters["bias"] is not None:
                replace_tensor(module, "bias", module._parameters["bias"].detach().clone())
            if isinstance(module, _BatchNorm) and module.running_mean is not None:
                replace_tensor(module, "running_mean", module.running_mean.clone())

    def measure(self, batches: Iterable[Inputs]) -> ChannelStats:
        """Measure the float model, by giving the model its float tensors for a while."""
        with self._as_float():
            return measure_channels(
                self._model, self._slimming.channels, batches, self._slimming.slimmers
            )

    @torch.no_grad()
    def run(self, stats: ChannelStats) -> None:
        """Write the values into the model's tensors, in place."""
        channels = self._slimming.channels
        orders = {name: ranking.order.numpy() for name, ranking in stats.rankings.items()}
        stays = channels.staying(self._slimming.widths, orders)
        for key, tensor in self._float_tensors.items():
            self._tensor(key).copy_(_cut(tensor, channels.tensors[key], stays))

        device = next(self._model.parameters()).device
        with torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
            traced = with_traces(self._model, stats.batches)
            replays = [Replay(self._model, trace, batch) for batch, trace in traced]
            last_calls = {call.layer: call for call in sorted(set().union(*stats.samples))}
            fits: dict[str, _LayerFit] = {}
            unfinished = set(self._readers)
            for call, waiting in track(self._in_step(replays), "Refitting", len(self._readers)):
                module = self._model.get_submodule(call.layer)
                weight = channels.tensors[call.layer, "weight"]
                fit = fits.pop(call.layer, None) or _LayerFit(module, weight, stays)
                for number in waiting:
                    fit.add(replays[number], stats.samples[number][call])
                fit.solve()
                if call != last_calls[call.layer]:  # A shared layer is fitted to all its calls.
                    fits[call.layer] = fit
                    continue
                unfinished.remove(call.layer)
                if not unfinished:  # The rest of the model need not run.
                    break

    def _in_step(self, replays: list[Replay]) -> Iterator[tuple[LayerCall, list[int]]]:
        """Yield each call of a reader, with the numbers of the batches that wait before it."""
        while True:
            calls = [replay.run_until(self._readers) for replay in replays]
            call = next(filter(None, calls), None)
            if call is None:
                return
            waiting = [number for number, own in enumerate(calls) if own == call]
            yield call, waiting
            for number in waiting:
                replays[number].run_step()

    def _tensor(self, key: Key) -> Tensor:
        module, name = key
        return own_tensors(self._model.get_submodule(module))[name]

    @contextmanager
    def _as_float(self) -> Iterator[None]:
        slim_tensors = {key: self._tensor(key) for key in self._float_tensors}
        slim_sizes = {
            (module, name): vars(self._model.get_submodule(module))[name]
            for module, name in self._float_sizes
        }
        # The model may have moved to another device or type since it was resized.
        moved = {key: self._float_tensors[key].to(slim) for key, slim in slim_tensors.items()}
        self._install(moved, self._float_sizes)
        try:
            yield
        finally:
            self._install(slim_tensors, slim_sizes)

    def _install(self, tensors: Mapping[Key, Any], sizes: Mapping[Key, Any]) -> None:
        for (module_name, name), tensor in tensors.items():
            module = self._model.get_submodule(module_name)
            holder: Any = module._parameters if name in module._parameters else module._buffers
            holder[name] = tensor
        for (module_name, name), size in sizes.items():
            vars(self._model.get_submodule(module_name))[name] = size


def _cut(tensor: Tensor, sized: Sized, stays: NDArray[np.bool_]) -> Tensor:
    for axis, units in sized.units.items():
        kept = torch.from_numpy(np.flatnonzero(stays[units]))
        tensor = tensor.index_select(axis, kept.to(tensor.device))
    return tensor


class _LayerFit:
    """Ridge regression for one layer, which pulls toward the float weights that it kept."""

    def __init__(self, module: nn.Module, weight: Sized, stays: NDArray[np.bool_]) -> None:
        self._layer = LayerMatrix(module)
        self._start = self._layer.matrix().clone()
        self._bias = module._parameters["bias"]
        self._moments = Moments()
        rows = np.arange(self._layer.outputs)
        if self._layer.output_axis in weight.units:
            rows = np.flatnonzero(stays[weight.units[self._layer.output_axis]])
        self._rows = torch.from_numpy(rows).to(self._start.device)
        self._norm_mean: Tensor | None = None

    def add(self, replay: Replay, samples: CallSamples) -> None:
        """Add the call before which the replay waits."""
        layer = self._layer
        positions = samples.positions
        after = aftermath_of(replay.trace, replay.position, layer.channel_axis)
        is_shared = sum(step.module == replay.step.module for step in replay.trace.steps) > 1
        if after.norm is not None and not is_shared:  # Its other calls may feed other norms.
            self._norm_mean = replay[after.norm.argument("running_mean")]
        targets = samples.targets[:, self._rows]
        if samples.skip_gain is not None:
            assert after.skip is not None
            skip = layer.by_position(replay[after.skip])[positions]
            targets -= (skip * samples.skip_gain[self._rows])[..., None]
        targets = targets.reshape(len(positions), *self._start.shape[:2]).transpose(0, 1)
        rows = layer.rows(replay[replay.step.inputs[0]], positions)
        self._moments.add(samples.weights, rows, targets)

    def solve(self) -> None:
        """Give the layer the best weights for the calls so far."""
        moments = self._moments
        if not moments.total:
            return
        has_sink = self._bias is not None or self._norm_mean is not None
        has_offset = has_sink and not self._layer.is_transposed
        hessian = moments.product("x", centred=has_offset)
        ridge = moments.ridge(hessian)
        hessian.diagonal(dim1=1, dim2=2).add_(ridge)
        wanted = moments.product("y", centred=has_offset) + ridge[..., None] * self._start.mT
        solution = torch.cholesky_solve(wanted, torch.linalg.cholesky(hessian))
        self._layer.set_matrix(solution.mT)
        if not has_offset:
            return
        offset = (moments.mean("y") - moments.mean("x") @ solution).flatten()
        if self._bias is not None:
            self._bias.copy_(offset)
        elif self._norm_mean is not None:
            self._norm_mean -= offset
