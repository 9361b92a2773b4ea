"""Fit the attached methods: in passes from the model's input, or one repeated block at a time."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from runner.compression.attached.stack import due_sparsities
from runner.compression.attached.weights import AttachedWeight, attached_weights, freeze
from runner.compression.block_chains import Block, ChainRunner, find_chains
from runner.compression.calibration import Calibrator, Loss, layer_groups
from runner.compression.methods import CalibrationStats
from runner.compression.tensor.calls import Inputs
from runner.compression.tuning import tune
from runner.console.progress import track
from runner.errors import refuse
from runner.system.resources import return_freed_memory

log = logging.getLogger(__name__)
# Hessians are measured for this many bytes of them at a time.
_LAYER_GROUP_BYTES = 64 * 2**20


class BlockStore(Protocol):
    """Keeps finished blocks, so that a kill costs one."""

    @property
    def folder(self) -> Path:
        """Where temporary files go too."""

    def finished(self, chain: Sequence[Block]) -> tuple[int, list[Sequence[Tensor]]]:
        """Count the chain's first blocks that are kept, and return the last one's outputs."""

    def restore(self, block: Block) -> None:
        """Give a kept block its compressed weights."""

    def keep(self, chain: Sequence[Block], position: int, outputs: list[Sequence[Tensor]]) -> None:
        """Store a block that is compressed, with what it gave for each batch while it was float."""


def calibrate(
    model: nn.Module,
    batches: Iterable[Inputs] | None,
    *,
    training: bool = False,
    loss: Loss | None = None,
    store: BlockStore | None = None,
) -> None:
    """Fit every stack that is not fitted yet: for good, or as the start of `training`."""
    weights = [weight for weight in attached_weights(model) if not weight.stack.fitted]
    refuse_non_finite(weights)
    fitter = _Fitter(weights, training)
    if batches is None:
        for weight in _calibration_groups(weights, math.inf)[0]:
            fitter.fit(weight, CalibrationStats())
        return

    if isinstance(batches, Iterator) and any("trial" in one.stack.needs() for one in weights):
        batches = list(batches)  # Trials read them a second time.
    calibrator = Calibrator(model, batches, loss)

    # 1. Set aside the weights in repeated blocks, and those that come after them.
    chains = []
    if calibrator.repeatable and not training and any(map(_needs_hessian, weights)):
        chains = find_chains(model, weights)
    in_blocks = {weight for chain in chains for block in chain for weight in block.weights}
    start = min(map(weights.index, in_blocks), default=len(weights))
    outside = [weight for weight in weights[start:] if weight not in in_blocks]

    # 2. Measure what needs the whole float model, and fit the weights before the blocks. Batches
    #    that can be read only once must give all Hessians in this pass.
    max_bytes = _LAYER_GROUP_BYTES if calibrator.repeatable else math.inf
    first_group, *later_groups = _calibration_groups(weights[:start], max_bytes)
    measured = [weight for weight in first_group if _needs_hessian(weight)]
    if measured or any(map(_needs_whole_model, weights)):
        calibrator.first_pass(weights, measured)
    tune(model, weights, batches)
    for weight in first_group:
        fitter.fit(weight, calibrator.pop_stats(weight))
    fitter.fit_in_passes(later_groups, calibrator)

    # 3. Fit the blocks, and then the rest.
    for chain in chains:
        runner = ChainRunner(model, chain, store.folder if store else None)
        if not fitter.fit_chain(chain, runner, batches, calibrator, store):
            left = [weight for block in chain for weight in block.weights]
            fitter.fit_in_passes(_calibration_groups(left, max_bytes), calibrator)
    fitter.fit_in_passes(_calibration_groups(outside, max_bytes), calibrator)


class _Fitter:
    """Fits weights, and freezes them unless training follows."""

    def __init__(self, weights: Sequence[AttachedWeight], training: bool) -> None:
        self._training = training
        self._progress = 0.0 if training else 1.0
        stacks = [(weight.stack, weight.parameter) for weight in weights]
        self._sparsities = due_sparsities(stacks, self._progress)

    def fit(self, weight: AttachedWeight, stats: CalibrationStats) -> None:
        for need in sorted(weight.stack.needs() - {"inputs", "trial"}):
            if getattr(stats, need) is None:
                weight.note(f"fitted from its weights alone: calibration gave it no {need}")
        sparsity = self._sparsities.get(weight.stack, 0.0)
        with without_autocast(weight), weight.in_memory():
            weight.stack.fit(weight.parameter, self._progress, sparsity, stats)
            del stats  # Frees the Hessian before packing takes memory.
            if not self._training:
                freeze(weight)

    def fit_in_passes(self, groups: list[list[AttachedWeight]], calibrator: Calibrator) -> None:
        """Give each group a pass from the model's input, through the groups before it."""
        for group in groups:
            measured = [weight for weight in group if _needs_hessian(weight)]
            if measured:
                calibrator.measure_hessians(measured)
            for weight in group:
                self.fit(weight, calibrator.pop_stats(weight))

    def fit_chain(
        self,
        chain: Sequence[Block],
        runner: ChainRunner,
        batches: Iterable[Inputs],
        calibrator: Calibrator,
        store: BlockStore | None,
    ) -> bool:
        """Fit block after block. Return false, with nothing done, if they prove to be no chain.

        Each block runs once, while it is float: that gives its Hessians and the next one's inputs.
        """
        done, outputs = store.finished(chain) if store else (0, [])
        if done < len(chain) and not runner.take(batches):
            return False
        if store and done:
            log.info("Going on after %s, the last block that was saved", chain[done - 1].name)
            for block in chain[:done]:
                store.restore(block)
            if done < len(chain):
                runner.outputs = outputs

        for position in track(range(done, len(chain)), "Compressing blocks"):
            weights = chain[position].weights
            calibrator.measure_block(list(filter(_needs_hessian, weights)), runner.calls(position))
            for weight in weights:
                self.fit(weight, calibrator.pop_stats(weight))
            if store:
                store.keep(chain, position, runner.outputs)
            return_freed_memory()
        return True


def _calibration_groups(
    weights: list[AttachedWeight], max_bytes: float
) -> list[list[AttachedWeight]]:
    """Group the weights by pass over the data. Those that need no Hessian lead the first group."""
    with_hessian = [weight for weight in weights if _needs_hessian(weight)]
    without_hessian = [weight for weight in weights if not _needs_hessian(weight)]
    first_group, *later_groups = layer_groups(with_hessian, _hessian_bytes, max_bytes)
    return [without_hessian + first_group, *later_groups]


def _needs_hessian(weight: AttachedWeight) -> bool:
    return "hessian" in weight.stack.needs()


def _needs_whole_model(weight: AttachedWeight) -> bool:
    return bool(weight.stack.needs() - {"hessian"} or weight.stack.transforms)


def _hessian_bytes(weight: AttachedWeight) -> int:
    _, module, _ = weight.sites[0]
    groups: int = getattr(module, "groups", 1)
    return 4 * weight.stack.layer.columns**2 * groups


def refuse_non_finite(weights: list[AttachedWeight]) -> None:
    problems = []
    for weight in weights:
        extremes = torch.stack(weight.parameter.detach().aminmax())
        if not extremes.isfinite().all():
            module_name, _, parameter_name = weight.sites[0]
            name = f"{module_name}.{parameter_name}"
            problems.append(f'"{name}" holds NaN or infinity, so it can\'t be compressed.')
    refuse(problems)


def without_autocast(weight: AttachedWeight) -> torch.autocast:
    return torch.autocast(weight.parameter.device.type, enabled=False)
