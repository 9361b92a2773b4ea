"""Measure the float model once: what its channels are worth, and what a refit should aim at."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, islice

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from runner.compression.methods import Ranking, Reader, Slimmer
from runner.compression.slimming.groups import Channels, Group
from runner.compression.slimming.matrices import LayerMatrix
from runner.compression.slimming.replay import LayerCall, Replay, peak_bytes, with_traces
from runner.compression.slimming.sampling import CallSamples, LayerSampler, SeenCall
from runner.compression.slimming.trace import record
from runner.compression.tensor.batches import refuse_single_batch
from runner.compression.tensor.calls import Inputs
from runner.console.progress import track
from runner.errors import UserError

log = logging.getLogger(__name__)
# A refit takes all batches through the model in step. It uses as many as fit into this.
_ACTIVATION_BYTES = 2 * 2**30


@attrs.frozen(eq=False)
class ChannelStats:
    """All that slimming needs of the data, for any widths.

    Attributes:
        rankings: by the name of the group.
        samples: for each of `batches`, those of each call of a layer that reads a ranked group.
    """

    channels: Channels
    rankings: dict[str, Ranking]
    batches: list[Inputs]
    samples: list[dict[LayerCall, CallSamples]]


def measure_channels(
    model: nn.Module,
    channels: Channels,
    batches: Iterable[Inputs],
    slimmers: Mapping[str, Slimmer],
) -> ChannelStats:
    """Rank the groups in `slimmers`, from one forward and backward pass of the batches."""
    groups = [group for group in channels.free if group.name in slimmers]
    readers = dict.fromkeys(reader for group in groups for reader in group.readers)
    device = next(model.parameters()).device
    with torch.random.fork_rng(devices=[]), torch.autocast(device.type, enabled=False):
        held = _first_batches(model, batches)
        samplers = {
            name: LayerSampler(name, model.get_submodule(name), len(held)) for name in readers
        }
        signs = torch.Generator().manual_seed(0)
        samples = []
        for batch, trace in with_traces(model, track(held, "Measuring channels")):
            with torch.inference_mode(False), torch.enable_grad():
                samples.append(_sample_batch(Replay(model, trace, batch), samplers, signs))

        rankings = {}
        for group in track(groups, "Ranking channels"):
            seen = [_reader(model, channels, group, name, samplers[name]) for name in group.readers]
            ranking = slimmers[group.name].rank(seen)
            rankings[group.name] = attrs.evolve(ranking, errors=ranking.errors / len(held))
    return ChannelStats(channels, rankings, held, samples)


def _first_batches(model: nn.Module, batches: Iterable[Inputs]) -> list[Inputs]:
    refuse_single_batch(batches)
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise UserError("calibration: there are no batches in it. Pass at least one.")
    count = max(1, _ACTIVATION_BYTES // max(1, peak_bytes(record(model, first))))
    held = list(islice(chain([first], remaining), count + 1))
    if len(held) > count:
        log.info("Slimming uses the first %d calibration batches, to bound its memory.", count)
    return held[:count]


def _sample_batch(
    replay: Replay, samplers: Mapping[str, LayerSampler], signs: torch.Generator
) -> dict[LayerCall, CallSamples]:
    """Run one batch forward and backward. Each layer is sampled when its gradient arrives."""
    waiting: dict[LayerCall, SeenCall] = {}
    samples: dict[LayerCall, CallSamples] = {}

    def take(call: LayerCall, gradient: Tensor | None) -> None:
        samples[call] = samplers[call.layer].sample(waiting.pop(call), gradient)

    # Asking for the gradient of this one number spares those of all the weights.
    anchor = torch.zeros((), requires_grad=True)
    while call := replay.run_until(samplers):
        waiting[call] = samplers[call.layer].see(replay)
        (value,) = replay.step.outputs
        replay.run_step()
        replay[value] = replay[value] + anchor
        replay[value].register_hook(partial(take, call))

    loss = _random_projection(replay, signs)
    if loss is not None:
        try:
            torch.autograd.grad(loss, anchor, allow_unused=True)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            log.warning("The model has no gradient, so all its outputs count alike: %s", cause)
    for call in list(waiting):
        take(call, None)
    return samples


def _random_projection(replay: Replay, signs: torch.Generator) -> Tensor | None:
    """Sum the answers with random signs. Its squared gradients estimate the Gauss-Newton matrix.

    The scale makes that the curvature of the squared error, as a share of the answers' variance.
    """
    terms = []
    for value in replay.trace.answers:
        answer = replay[value]
        if not answer.requires_grad or not answer.is_floating_point() or not answer.numel():
            continue
        answer = replay.trace.padding.strip(answer).float()
        finite = answer.masked_fill(~answer.isfinite(), 0)
        spread = float((finite.detach() - finite.detach().mean()).norm())
        directions = torch.randint(2, answer.shape, generator=signs, dtype=torch.int8) * 2 - 1
        terms.append((finite * directions.to(answer.device)).sum() / (spread or 1.0))
    if not terms:
        return None
    return torch.stack(terms).sum()


def _reader(
    model: nn.Module, channels: Channels, group: Group, name: str, sampler: LayerSampler
) -> Reader:
    layer = LayerMatrix(model.get_submodule(name))
    units = channels.tensors[name, "weight"].units[layer.input_axis]
    ranks = np.full(channels.unit_count, -1)
    ranks[group.units] = np.arange(group.width)
    by_column = np.repeat(ranks[units], layer.window)
    # Sorting puts the columns of other groups first, and then those of each unit together.
    columns = np.argsort(by_column, kind="stable")[(by_column < 0).sum() :]
    # Not every device has the float64 that a ranking may need.
    return Reader(
        matrix=sampler.weighted_matrix().cpu(),
        hessian=sampler.hessian().cpu(),
        columns=torch.from_numpy(columns).reshape(group.width, -1),
    )
