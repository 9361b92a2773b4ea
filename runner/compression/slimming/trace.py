"""Record the operations of one call of a model, as a graph that can be read and run again.

This costs less than a forward pass, where `torch.export` takes seconds, so every batch and
every trial of other widths can have its own graph. A convolution or a linear layer is one step.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from runner.compression.attached.report import own_tensors
from runner.compression.slimming.matrices import is_plain_layer
from runner.compression.tensor.batches import evaluating, run_batch
from runner.compression.tensor.calls import Inputs, map_tensors, plain_batch, tensors
from runner.compression.tensor.padding import Padding

# A tensor of the state dict: the name of its module, and its own.
Key = tuple[str, str]

_VALUE_READERS = {"tolist", "numpy", "item", "__array__", "__bool__", "__int__", "__float__"}
# By operation: the position of its input, and the rank from which that begins with samples.
_PRODUCTS = {
    "linear": (0, 2),
    "addmm": (1, 2),
    "conv1d": (0, 3),
    "conv2d": (0, 4),
    "conv3d": (0, 5),
}


class UntraceableError(Exception):
    """One call does not show all that the model may do."""


@attrs.frozen(eq=False)
class Value:
    """Stands for a tensor. It is `computed` if it follows from weights or from float inputs."""

    shape: tuple[int, ...]
    bytes: int
    computed: bool


@attrs.frozen(eq=False)
class Step:
    """One operation, or the whole call of the layer `module` if `operation` is None.

    Attributes:
        module: the innermost one that was running.
        args: with a `Value` for each tensor, as in `kwargs`.
    """

    operation: Any
    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        """The operation's name, which is the same for its in-place form."""
        if self.operation is None:
            return "layer"
        return str(self.operation.overloadpacket.__name__).removesuffix("_")

    def argument(self, name: str) -> Any:
        """Return an argument by its name in the operation's schema; None if it has no such one."""
        for position, declared in enumerate(self.operation._schema.arguments):
            if declared.name == name:
                if position < len(self.args):
                    return self.args[position]
                return self.kwargs.get(name, declared.default_value)
        return None


@attrs.define(eq=False, slots=False)
class Trace:
    """One call of a model.

    Attributes:
        answers: those of the `outputs` that the model is judged by.
        fits_other_values: whether it also holds for other inputs of the same shapes.
    """

    steps: list[Step] = attrs.field(factory=list)
    inputs: list[Value] = attrs.field(factory=list)
    state: dict[Value, Key] = attrs.field(factory=dict)
    constants: dict[Value, Tensor] = attrs.field(factory=dict)
    outputs: list[Value] = attrs.field(factory=list)
    answers: list[Value] = attrs.field(factory=list)
    padding: Padding = attrs.field(factory=Padding)
    fits_other_values: bool = True

    @cached_property
    def users(self) -> dict[Value, list[int]]:
        """The positions of the steps that read each value. An output is read after the last."""
        users: dict[Value, list[int]] = {}
        for position, step in enumerate(self.steps):
            for value in step.inputs:
                users.setdefault(value, []).append(position)
        for value in self.outputs:
            users.setdefault(value, []).append(len(self.steps))
        return users


def record(model: nn.Module, batch: Inputs, trace: Trace | None = None) -> Trace:
    """Call the model in eval mode. If that raises, a given `trace` holds the steps until then."""
    trace = trace or Trace()
    recorder = _Recorder(model, trace)
    batch = map_tensors(torch.clone, plain_batch(batch))  # A model may write into its inputs.
    trace.inputs = [recorder.add(tensor, tensor.is_floating_point()) for tensor in tensors(batch)]
    with evaluating(model), torch.no_grad(), trace.padding.watching(model), recorder.recording():
        outputs = run_batch(model, batch)
    trace.outputs = [recorder.value_of(tensor) for tensor in _returned_tensors(outputs, set())]
    trace.answers = trace.outputs
    if isinstance(outputs, Mapping) and isinstance(outputs.get("logits"), Tensor):
        trace.answers = [recorder.value_of(outputs["logits"])]
    return trace


def _returned_tensors(found: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yield the tensors in containers and objects. A cache of keys and values may get narrower."""
    if id(found) in seen or isinstance(found, nn.Module | type):
        return
    seen.add(id(found))
    if isinstance(found, Tensor):
        yield found
    elif isinstance(found, Mapping):
        for part in found.values():
            yield from _returned_tensors(part, seen)
    elif isinstance(found, tuple | list):
        for part in found:
            yield from _returned_tensors(part, seen)
    elif hasattr(found, "__dict__") and not type(found).__name__.endswith("Cache"):
        yield from _returned_tensors(vars(found), seen)


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._trace = trace
        self._values = WeakIdKeyDictionary()
        self._running = [""]
        self._in_layer = False
        for module_name, module in model.named_modules():
            for name, tensor in own_tensors(module).items():
                if tensor not in self._values:
                    value = self.add(tensor, isinstance(tensor, nn.Parameter))
                    trace.state[value] = (module_name, name)

    def add(self, tensor: Tensor, computed: bool) -> Value:
        value = Value(tuple(tensor.shape), tensor.numel() * tensor.element_size(), computed)
        self._values[tensor] = value
        return value

    def value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._trace.constants[self.add(tensor, False)] = tensor
        value: Value = self._values[tensor]
        return value

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, module in self._model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    continue
                is_layer = is_plain_layer(module)
                enter = partial(self._enter, name, is_layer)
                undo.enter_context(module.register_forward_pre_hook(enter))
                leave = module.register_forward_hook(self._leave, with_kwargs=True, prepend=True)
                undo.enter_context(leave)
            # Below autograd, `reshape` or `batch_norm` arrive whole, and alike on every device.
            with torch._C._AutoDispatchBelowAutograd(), _ValueWatcher(self.read), self:
                yield

    def _enter(self, name: str, is_layer: bool, module: nn.Module, args: Any) -> None:
        self._running.append(name)
        self._in_layer = is_layer

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        if self._in_layer:
            self._add_step(None, args, kwargs, outputs)
        self._in_layer = False
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_layer:
            return _without_arithmetic(func, args, kwargs)
        outputs = func(*args, **kwargs)
        for tensor in _deciding_tensors(func, args):
            self.read(tensor)
        if tensors(outputs):
            self._add_step(func, args, kwargs, outputs)
        return outputs

    def read(self, tensor: Tensor) -> None:
        """Note that Python's path, or a shape, follows from the numbers in this tensor."""
        self._trace.fits_other_values = False
        if self.value_of(tensor).computed:
            place = f'"{self._running[-1]}"' if self._running[-1] else "its forward"
            raise UntraceableError(f"what {place} does depends on the values that it computes")

    def _add_step(self, operation: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        args, kwargs = map_tensors(self.value_of, (tuple(args), dict(kwargs)))
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Value)]
        computed = operation is None or any(value.computed for value in inputs)
        results = [self.add(tensor, computed) for tensor in tensors(outputs)]
        self._trace.steps.append(Step(operation, self._running[-1], args, kwargs, inputs, results))


def _without_arithmetic(operation: Any, args: Any, kwargs: Any) -> Any:
    """Return zeros in place of a layer's product, as nothing in a trace depends on its values.

    The product of no samples still checks the shapes, and tells those of the result.
    """
    position, least_rank = _PRODUCTS.get(operation.overloadpacket.__name__, (None, 0))
    if position is None or args[position].dim() < least_rank:
        return operation(*args, **kwargs)
    if not all(tensor.is_contiguous() for tensor in tensors(args)):  # The result's layout follows.
        return operation(*args, **kwargs)
    x = args[position]
    empty = operation(*args[:position], x[:0], *args[position + 1 :], **kwargs)
    return empty.new_zeros(len(x), *empty.shape[1:])


def _deciding_tensors(operation: Any, args: Any) -> list[Tensor]:
    """List the arguments whose numbers become a Python value, or the shape of the result."""
    name = operation.overloadpacket.__name__
    if name == "index":
        return [index for index in tensors(args[1]) if index.dtype == torch.bool]
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    is_nonzero = name in ("nonzero_numpy", "where") and len(args) == 1
    if is_nonzero or name in ("item", "is_nonzero") or any(tag in operation.tags for tag in tags):
        return tensors(args)
    return []


class _ValueWatcher(TorchFunctionMode):
    """Sees the reads that pass the dispatcher by. It also turns off torch's fused attention."""

    def __init__(self, read: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _VALUE_READERS:
            self._read(args[0])
        return func(*args, **(kwargs or {}))
