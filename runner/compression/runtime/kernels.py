"""The contract between `convert` and a kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
from torch import Tensor, nn

from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.layers import Kind
from runner.compression.tensor.packed import PackedInput, PackedWeight

# The kinds of layer whose forward no kernel can replace. A kernel may still store their weights.
NO_KERNEL_REASONS: dict[Kind, str] = {
    "attention": "attention reads this weight itself, and calls no layer",
    "recurrent": "kernels do not compute recurrent layers",
    "raw": "the module reads this weight itself, and calls no layer",
}


@attrs.frozen(eq=False)
class KernelLayer:
    """A compressed layer as it is offered to kernels.

    Attributes:
        module: for its bias, stride and the like.
        shared: the same dict for all layers with one tied weight, to repack it only once.
    """

    module: nn.Module
    kind: Kind
    packed: PackedWeight
    input: PackedInput | None
    shared: dict[Any, Any] = attrs.field(factory=dict)


@attrs.frozen
class Fusion:
    """One call in place of `length` modules of a sequence, for inputs with `dim` axes."""

    length: int
    dim: int
    forward: Callable[[Tensor], Tensor]


class Kernel:
    """Runs one layer from its packed weight. Register a subclass with `register_kernel(name)`.

    Attributes:
        modes: the mask of modes that it serves; never RAW.
        priority: CPU and GPU mode take the highest that accepts. Built-in kernels are below 0.
        transforms_input: it applies `layer.input` itself. Otherwise that is done before the call.
        computes: false for a kernel that only stores the weight, which the module's own forward
            then decodes on each call. Such a kernel needs no `forward`, and fits any layer.
        float32_only: in a 16-bit layer, it is given a float32 copy of the input, and its output
            is rounded to the layer's type.
        smooths: it knows a weight's `column_scale`. Other kernels are not offered such a weight.
    """

    modes: ClassVar[int] = RuntimeMode.CPU | RuntimeMode.INFERENCE_AUTO
    priority: ClassVar[int] = 0
    transforms_input: ClassVar[bool] = False
    computes: ClassVar[bool] = True
    float32_only: ClassVar[bool] = False
    smooths: ClassVar[bool] = False

    @classmethod
    def refusal(cls, layer: KernelLayer) -> str | None:
        """Say why this kernel won't take the layer, or return None if it will."""
        return None

    def __init__(self, layer: KernelLayer) -> None:
        """Repack the weight. Keeping `layer` itself would keep a byte for every code."""

    def forward(self, x: Tensor) -> Tensor:
        """Compute the layer's output, bias included."""
        raise NotImplementedError(f"{type(self).__name__} has no forward.")

    def packed(self) -> PackedWeight:
        """Rebuild `layer.packed`. Without this method the original is kept beside the kernel."""
        raise NotImplementedError

    @classmethod
    def fuse(
        cls, modules: Sequence[nn.Module], kernels: Mapping[nn.Module, "Kernel"]
    ) -> Fusion | None:
        """Fuse the first few `modules`, which run in turn in eval mode, or return None.

        `kernels` holds this class's kernel for each module that has one.
        """
        return None


@attrs.frozen
class KernelChoice:
    """The kernel that runs a layer, or why there is none."""

    kernel: str | None
    reason: str | None = None


def overrides(kernel: Kernel, method: str) -> bool:
    """Tell whether a kernel defines one of the optional methods."""
    return any(method in vars(cls) for cls in type(kernel).__mro__ if cls is not Kernel)
