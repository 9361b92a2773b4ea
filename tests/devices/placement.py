"""A GPU's placement rules, enforced on CPU tensors.

A tensor is "on the GPU" if its storage carries a mark, so views and parameters follow by
themselves. The numbers are the CPU's. What a GPU would refuse is refused: mixed devices,
`.numpy()`, a CPU generator, float64 on MPS, and on CUDA the operations that can't be deterministic
when that is asked for. Random operations have a stream of their own.
"""

import functools

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MARK = "on_simulated_gpu"
_MOVES = {"to", "cpu", "cuda", "type_as"}
# These take tensors from any device, and make no new one.
_ANY_DEVICE = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "backward"}
# These use only the shape of their second argument.
_SHAPED_LIKE = {"view_as", "expand_as", "reshape_as"}
# Elementwise operations take a CPU tensor without axes as a number. These do not.
_NO_CPU_SCALARS = {"stack", "cat", "equal"}
_NEVER_DETERMINISTIC = {"cumsum", "cumsum_", "histc", "kthvalue"}
_RANDOM = ("rand", "dropout", "bernoulli", "normal", "uniform", "multinomial")
_make_wrapper = Tensor._make_wrapper_subclass


def is_marked(tensor):
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return False
    return getattr(tensor.untyped_storage(), _MARK, False)


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


class PlacementRules(TorchFunctionMode):
    """Inside this mode, torch has one device of `kind`, "cuda" or "mps"."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.generator = torch.Generator()
        self.generator.seed()  # Other numbers in each process, until it is seeded.

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _ANY_DEVICE:
            return function(*args, **kwargs)
        if name in _MOVES:
            return self._move(name, *args, **kwargs)
        if name == "__deepcopy__":
            return self._placed(function(*args, **kwargs), is_marked(args[0]))
        if name == "register_post_accumulate_grad_hook":
            return function(args[0], functools.partial(self._run_hook, args[1]))
        if name == "register_hook":
            on_gpu = is_marked(args[0])
            return function(args[0], functools.partial(self._run_gradient_hook, args[1], on_gpu))
        if name in ("numpy", "__array__") and is_marked(args[0]) and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self._compute(name, function, args, kwargs)

    def make_wrapper(self, cls, *args, **kwargs):
        """Stands in for `Tensor._make_wrapper_subclass`, which no mode is asked about."""
        on_gpu = torch.device(kwargs.get("device") or "cpu").type == self.device.type
        if on_gpu:
            kwargs["device"] = "cpu"
        return self._placed(_make_wrapper(cls, *args, **kwargs), on_gpu)

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        name = getattr(getter.__self__, "__name__", "")
        if name not in ("device", "is_cpu", "is_cuda", "is_mps", "grad") or not is_marked(tensor):
            return value
        if name == "device":
            return self.device
        if name == "grad":
            # Autograd computes outside the mode, so its results are marked when they are read.
            return value if value is None else self._placed(value, True)
        return name == f"is_{self.device.type}"

    def _run_hook(self, hook, parameter):
        with self:
            hook(parameter)

    def _run_gradient_hook(self, hook, on_gpu, gradient):
        self._placed(gradient, on_gpu)
        with self:
            return hook(gradient)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        dtype = None
        layout = kwargs.get("memory_format")
        if name in ("cpu", "cuda"):
            to_gpu = self._is_gpu(name)
        elif args and isinstance(args[0], Tensor):
            to_gpu = is_marked(args[0])
            dtype = args[0].dtype
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
            to_gpu = is_marked(tensor) if device is None else self._is_gpu(device)
        copy = copy or to_gpu != is_marked(tensor)
        layout = layout or torch.preserve_format
        return self._placed(tensor.to(dtype=dtype, copy=copy, memory_format=layout), to_gpu)

    def _compute(self, name, function, args, kwargs):
        inputs = _tensors_in(args[:1] if name in _SHAPED_LIKE else (*args, *kwargs.values()))
        on_gpu = any(map(is_marked, inputs))
        if on_gpu:
            self._refuse_mixing(name, args, inputs)
        if name in ("tensor", "as_tensor") and args and not isinstance(args[0], Tensor):
            on_gpu = False
        if kwargs.get("device") is not None:
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return self._move("to", args[0], kwargs["device"], kwargs.get("dtype"))
            on_gpu = self._is_gpu(kwargs["device"])
            if on_gpu:
                kwargs["device"] = "cpu"
        if not on_gpu:
            return function(*args, **kwargs)

        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a '{self.device.type}' device type for generator")
        if name in _NEVER_DETERMINISTIC and self._must_be_deterministic(args[0]):
            raise RuntimeError(f"{name} does not have a deterministic implementation")
        if any(word in name for word in _RANDOM):
            result = self._draw(function, args, kwargs)
        else:
            result = function(*args, **kwargs)
        for tensor in _tensors_in([result]):
            self._placed(tensor, True)
        return result

    def _refuse_mixing(self, name, args, inputs):
        on_cpu = [tensor for tensor in inputs if not is_marked(tensor)]
        if not on_cpu:
            return
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors_in([args[1]])
            if not is_marked(args[0]):
                allowed = not any(map(is_marked, indices))
            else:
                # Indices may be on the CPU. So may values, if they are copied into a slice.
                scattered = _tensors_in(args[2:]) if indices else []
                allowed = all(is_marked(values) or values.ndim == 0 for values in scattered)
        else:
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            writes_to_cpu = in_place and not is_marked(inputs[0])
            only_scalars = all(tensor.ndim == 0 for tensor in on_cpu)
            allowed = only_scalars and not writes_to_cpu and name not in _NO_CPU_SCALARS
        if not allowed:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got "
                f"{self.device} and cpu"
            )

    def _must_be_deterministic(self, tensor):
        applies = self.device.type == "cuda" and tensor.is_floating_point()
        return applies and torch.are_deterministic_algorithms_enabled()

    def _draw(self, function, args, kwargs):
        """Run a random operation on the GPU's stream, and leave the CPU's as it is."""
        cpu_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            return function(*args, **kwargs)
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(cpu_state)

    def _is_gpu(self, device):
        if isinstance(device, int):
            return True
        kind = torch.device(device).type
        if kind not in ("cpu", "meta", self.device.type):
            raise RuntimeError(f"This machine has no {kind} device")
        return kind == self.device.type

    def _placed(self, tensor, on_gpu):
        if on_gpu and tensor.layout == torch.strided:
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS doesn't support float64")
            setattr(tensor.untyped_storage(), _MARK, True)
        return tensor
