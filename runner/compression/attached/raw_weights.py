"""Find the parameters that a model multiplies by without a layer, by watching one call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runner.compression.attached.edits import Edit
from runner.compression.tensor.batches import evaluating, run_batch
from runner.compression.tensor.calls import Inputs
from runner.compression.tensor.layers import declare_raw_weight, raw_candidates
from runner.errors import UserError
from runner.parsing.schema import Range

# By function: the position and keyword of its weight, and the weight's axis of outputs.
_CONVOLUTIONS = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], (1, "weight", 0)),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], (1, "weight", 1)),
}
_PRODUCTS = {
    "linear": (1, "weight", -2),
    "matmul": (1, "other", -1),
    "addmm": (2, "mat2", -1),
    **dict.fromkeys(["mm", "bmm", "_grouped_mm", "grouped_mm_fallback"], (1, "mat2", -1)),
}
# These return the same matrices, or some of a stack's.
_CONVERSIONS = {"to", "type_as", "float", "half", "bfloat16", "contiguous"}
_TRANSPOSITIONS = {"t", "T", "mT"}


@attrs.frozen
class RawWeight(Edit):
    """Declare a parameter to be a weight whose outputs lie on `axis`, as in `PackedWeight`."""

    name = "raw_weight"

    parameter: str
    axis: Annotated[int, Range(-2, 1)]

    def apply(self, module: nn.Module) -> None:
        if self.parameter not in raw_candidates(module):
            raise UserError(f'it has no matrix "{self.parameter}" of its own')
        declare_raw_weight(module, self.parameter, self.axis)


def find_raw_weights(
    model: nn.Module, modules: Mapping[str, nn.Module], batch: Inputs
) -> dict[str, list[Edit]]:
    """Run the model, and declare each parameter of `modules` that the call used as a weight."""
    candidates = {name: raw_candidates(module) for name, module in modules.items()}
    watcher = _Watcher([tensor for own in candidates.values() for tensor in own.values()])
    with evaluating(model), torch.no_grad(), watcher:
        run_batch(model, batch)

    edits: dict[str, list[Edit]] = {}
    for module_name, own in candidates.items():
        for name, parameter in own.items():
            if id(parameter) in watcher.axes:
                edit = RawWeight(name, watcher.axes[id(parameter)])
                edits.setdefault(module_name, []).append(edit)
    return edits


class _Source(NamedTuple):
    """Where a tensor's matrices come from. Holding the tensor keeps its `id` from being reused."""

    tensor: Tensor
    parameter: Tensor
    transposed: bool


class _Watcher(TorchFunctionMode):
    """Follows parameters through casts, transposes and the choice of experts, to their products.

    Attributes:
        axes: by the `id` of a parameter, its axis of outputs in its first use.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.axes: dict[int, int] = {}
        self._sources = {id(tensor): _Source(tensor, tensor, False) for tensor in parameters}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":  # A property, such as `T`.
            name = func.__self__.__name__  # type: ignore[attr-defined]

        if name in _CONVOLUTIONS or name in _PRODUCTS:
            position, keyword, axis = (_CONVOLUTIONS | _PRODUCTS)[name]
            weight = args[position] if len(args) > position else kwargs.get(keyword)
            self._record(weight, axis)
            if name == "bmm" and args:  # Experts may come first, with each token as a column.
                self._record(args[0], -2)
        elif args and id(args[0]) in self._sources:
            self._follow(name, args, result)
        return result

    def _follow(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Remember the result of a function, if it still holds whole matrices of `args[0]`."""
        tensor, parameter, transposed = self._sources[id(args[0])]
        if _swaps_last_axes(name, args):
            transposed = not transposed
        elif name not in _CONVERSIONS and not _picks_matrices(name, args):
            return
        for part in result if isinstance(result, tuple) else [result]:
            if part is not tensor:
                self._sources[id(part)] = _Source(part, parameter, transposed)

    def _record(self, weight: Any, axis: int) -> None:
        if id(weight) not in self._sources:
            return
        _, parameter, transposed = self._sources[id(weight)]
        is_convolution = axis >= 0
        if is_convolution and (transposed or weight.shape != parameter.shape):
            return
        if transposed:
            axis = -3 - axis  # -1 and -2 change places.
        if parameter.dim() == 2:
            axis %= 2
        self.axes.setdefault(id(parameter), axis)


def _swaps_last_axes(name: str, args: Sequence[Any]) -> bool:
    rank = args[0].dim()
    if name == "transpose":
        return {axis % rank for axis in args[1:]} == {rank - 2, rank - 1}
    return name == "mT" or (name in _TRANSPOSITIONS and rank == 2)


def _picks_matrices(name: str, args: Sequence[Any]) -> bool:
    """Tell whether the call indexes only the first axis of a stack of matrices."""
    if args[0].dim() < 3:
        return False
    if name == "unbind":  # This is how torch iterates over a tensor.
        return tuple(args[1:]) in ((), (0,))
    return name == "__getitem__" and isinstance(args[1], int | Tensor)
