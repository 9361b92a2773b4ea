"""Find a model's repeated blocks, and run them one at a time on inputs that are kept on disk.

A block's arguments are learnt from one call of the model in which only the first block computes:
each is either an output of the block before, or a constant such as a mask. A real call then has
to prove that, or the blocks are not taken for a chain.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from runner.compression.attached.weights import AttachedWeight
from runner.compression.tensor.batches import evaluating, run_batch
from runner.compression.tensor.calls import Inputs, map_tensors, tensors
from runner.compression.tensor.on_demand import Spool, loaded
from runner.compression.tensor.padding import Padding

# With a smaller share of the weights in blocks, passes from the model's input cost little.
_LEAST_SHARE = 0.2


class _ChainEndedError(Exception):
    """Ends a call of the model, once the last block has got its arguments."""


class _NoChainError(Exception):
    """The blocks do not just hand their outputs on, once each and in order."""


@attrs.frozen(eq=False)
class Block:
    """`weights` are those that only this block uses."""

    name: str
    module: nn.Module
    weights: list[AttachedWeight]


def find_chains(model: nn.Module, weights: Sequence[AttachedWeight]) -> list[list[Block]]:
    """List the outermost runs of modules that have one class, and many of `weights`."""
    total = sum(weight.parameter.numel() for weight in weights)

    def search(prefix: str, parent: nn.Module) -> Iterator[list[Block]]:
        children = {prefix + name: child for name, child in parent.named_children()}
        is_list = isinstance(parent, nn.ModuleList | nn.Sequential)
        if is_list and len(children) > 1 and len(set(map(type, children.values()))) == 1:
            chain = [Block(name, child, _inside(name, weights)) for name, child in children.items()]
            held = sum(weight.parameter.numel() for block in chain for weight in block.weights)
            if held >= _LEAST_SHARE * total:
                yield chain
                return
        for name, child in children.items():
            yield from search(f"{name}.", child)

    return list(search("", model))


def _inside(block: str, weights: Sequence[AttachedWeight]) -> list[AttachedWeight]:
    return [
        weight
        for weight in weights
        if all(name.startswith(f"{block}.") for name, _, _ in weight.sites)
    ]


@attrs.frozen
class _Output:
    """Stands for one of the tensors that the block before returns."""

    index: int


@attrs.frozen(eq=False)
class _Arguments:
    """One block's arguments for one batch, flattened."""

    leaves: list[Any]
    structure: Any

    def filled(self, outputs: Sequence[Tensor]) -> Any:
        """Return `(args, kwargs)`, all of it new, since a block may write into it."""
        leaves = []
        for leaf in self.leaves:
            if isinstance(leaf, _Output):
                leaf = outputs[leaf.index]
            leaves.append(loaded(leaf) if isinstance(leaf, Tensor) else _own_copy(leaf))
        return pytree.tree_unflatten(leaves, self.structure)

    def match(self, arguments: Any, outputs: Sequence[Tensor]) -> bool:
        expected, _ = pytree.tree_flatten(self.filled(outputs))
        actual, structure = pytree.tree_flatten(arguments)
        return structure == self.structure and all(map(_are_alike, expected, actual))


def _own_copy(leaf: Any) -> Any:
    """Copy what a block may change, such as a cache of keys and values."""
    if callable(leaf):
        return leaf
    return copy.deepcopy(leaf)


def _are_alike(expected: Any, actual: Any) -> bool:
    if isinstance(expected, Tensor):
        return isinstance(actual, Tensor) and torch.equal(expected, actual)
    if isinstance(expected, bool | int | float | str):
        return bool(expected == actual)
    return type(expected) is type(actual)


@attrs.define(eq=False)
class _Batch:
    """The arguments of every block, and the outputs of the last one that has run."""

    padding: Padding
    arguments: list[_Arguments]
    outputs: Sequence[Tensor] = ()


class ChainRunner:
    """Holds all batches between two blocks of a chain."""

    def __init__(self, model: nn.Module, chain: Sequence[Block], scratch: Path | None) -> None:
        self._model = model
        self._chain = chain
        self._scratch = scratch
        self._batches: list[_Batch] = []

    def take(self, batches: Iterable[Inputs]) -> bool:
        """Learn the blocks' arguments for each batch. Return false if they are no chain."""
        spool = Spool(self._scratch)
        with torch.no_grad(), evaluating(self._model), suppress(_NoChainError):
            for inputs in batches:
                self._batches.append(self._record(inputs, spool))
                if len(self._batches) == 1:
                    self._prove(inputs, self._batches[0])
            return bool(self._batches)
        return False

    @property
    def outputs(self) -> list[Sequence[Tensor]]:
        """For each batch, what the last block to run has returned."""
        return [batch.outputs for batch in self._batches]

    @outputs.setter
    def outputs(self, saved: list[Sequence[Tensor]]) -> None:
        for batch, outputs in zip(self._batches, saved, strict=True):
            batch.outputs = outputs

    def calls(self, position: int) -> Iterator[tuple[Padding, Callable[[], None]]]:
        """Yield for each batch its padding, and a function that takes it through this block."""
        spool = Spool(self._scratch)

        def run(batch: _Batch) -> None:
            args, kwargs = batch.arguments[position].filled(batch.outputs)
            outputs = self._chain[position].module.forward(*args, **kwargs)
            batch.outputs = [spool.keep(tensor) for tensor in tensors(outputs)]

        for batch in self._batches:
            yield batch.padding, partial(run, batch)

    def _record(self, inputs: Inputs, spool: Spool) -> _Batch:
        batch = _Batch(Padding(), [])
        # By identity, as all blocks get the same mask. The tensors are held, so no id is reused.
        constants: dict[int, tuple[Tensor, Tensor]] = {}
        returned: Any = None

        def as_stored(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return _own_copy(leaf)
            for index, output in enumerate(tensors(returned)):
                if leaf is output:
                    return _Output(index)
            if id(leaf) not in constants:
                constants[id(leaf)] = (leaf, spool.keep(leaf))
            return constants[id(leaf)][1]

        def stand_in(position: int, forward: Any, args: Any, kwargs: Any) -> Any:
            nonlocal returned
            leaves, structure = pytree.tree_flatten((args, kwargs))
            batch.arguments.append(_Arguments(list(map(as_stored, leaves)), structure))
            if position == 0:
                returned = forward(*args, **kwargs)
            returned = map_tensors(Tensor.clone, returned)
            return returned

        with batch.padding.watching(self._model):
            try:
                self._call_model(inputs, stand_in, to_the_end=False)
            except Exception as error:  # A real call raises again what is the model's own fault.
                raise _NoChainError from error
        return batch

    def _prove(self, inputs: Inputs, batch: _Batch) -> None:
        outputs: list[Tensor] = []

        def checked(position: int, forward: Any, args: Any, kwargs: Any) -> Any:
            nonlocal outputs
            if not batch.arguments[position].match((args, kwargs), outputs):
                raise _NoChainError
            returned = forward(*args, **kwargs)
            outputs = [tensor.clone() for tensor in tensors(returned)]
            return returned

        self._call_model(inputs, checked, to_the_end=True)

    def _call_model(
        self, inputs: Inputs, run_block: Callable[[int, Any, Any, Any], Any], *, to_the_end: bool
    ) -> None:
        """Run the model or its first part, with `run_block` in place of each block's `forward`."""
        calls = 0

        def in_order(position: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            if position != calls:
                raise _NoChainError
            calls += 1
            returned = run_block(position, forward, args, kwargs)
            if calls == len(self._chain) and not to_the_end:
                raise _ChainEndedError
            return returned

        with ExitStack() as undo, suppress(_ChainEndedError):
            for position, block in enumerate(self._chain):
                replacement = partial(in_order, position, block.module.forward)
                undo.enter_context(_with_forward(block.module, replacement))
            run_batch(self._model, inputs)
        if calls != len(self._chain):
            raise _NoChainError


@contextmanager
def _with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
