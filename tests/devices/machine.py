"""Give torch and Lightning a GPU: the machine's own if it has one, else a simulated one."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from tests.devices.placement import PlacementRules

KINDS = ("cuda", "mps")


def is_real(kind):
    if kind == "cuda":
        return torch.backends.cuda.is_built() and torch.cuda.device_count() > 0
    return torch.backends.mps.is_available()


@contextmanager
def gpu(kind):
    """Yield the device, for the length of the block."""
    if is_real(kind):
        yield torch.device(kind, 0)
    else:
        with simulated(kind) as device:
            yield device


@contextmanager
def simulated(kind):
    # These look at the machine when they are imported, and must see the true one.
    # Lightning also sets a variable, which would hide that the command has to.
    with mock.patch.dict(os.environ):
        import lightning.pytorch  # noqa: F401
        import torch._dynamo

    rules = PlacementRules(kind)
    hardware = _cuda(rules.generator) if kind == "cuda" else _mps(rules.generator)
    with ExitStack() as undo:
        for target, value in hardware.items():
            undo.enter_context(mock.patch(target, value, create=True))
        undo.enter_context(mock.patch("torch.onnx.export", _without_rules(torch.onnx.export)))
        undo.enter_context(mock.patch("torch.Tensor._make_wrapper_subclass", rules.make_wrapper))
        undo.enter_context(rules)
        yield rules.device


def _nothing(*args, **kwargs):
    return None


def _random_state(module, generator):
    return {
        f"{module}.manual_seed": generator.manual_seed,
        f"{module}.get_rng_state": lambda device=None: generator.get_state(),
        f"{module}.set_rng_state": lambda state, device=None: generator.set_state(state),
    }


def _cuda(generator):
    """Replace what lies below `torch.cuda.is_available`, so that torch's own check runs."""
    driver_users = set()
    idle_stream = SimpleNamespace(is_capturing=lambda: False)

    def count_devices():
        # A process that is forked after the driver has started can't use it.
        return int(driver_users <= {os.getpid()})

    def count_through_driver():
        driver_users.add(os.getpid())
        return count_devices()

    return _random_state("torch.cuda", generator) | {
        "torch.cuda._is_compiled": lambda: True,
        "torch._C._cuda_getDeviceCount": count_through_driver,
        "torch.cuda.device_count": count_devices,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.manual_seed_all": generator.manual_seed,
        "torch.cuda.get_rng_state_all": lambda: [generator.get_state()],
        "torch.cuda.set_rng_state_all": lambda states: [generator.set_state(s) for s in states],
        "torch.cuda.get_device_capability": lambda device=None: (7, 0),
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: True,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        # Optimizers ask this instead, in a build of torch that has CUDA.
        "torch.accelerator.current_stream": lambda device=None: idle_stream,
        # A build with CUDA brings Triton, which would ask the driver about the device.
        "torch.utils._triton.has_triton": lambda: False,
        "torch.cuda.set_device": _nothing,
        "torch.cuda.synchronize": _nothing,
    }


def _mps(generator):
    available = staticmethod(lambda: True)
    return _random_state("torch.mps", generator) | {
        "torch.backends.mps.is_available": lambda: True,
        "torch.mps.device_count": lambda: 1,
        "lightning.fabric.accelerators.mps.MPSAccelerator.is_available": available,
        "lightning.pytorch.accelerators.mps.MPSAccelerator.is_available": available,
    }


def _without_rules(export):
    """Torch would trace the rules as part of the model. They do not matter to one on the CPU."""

    def export_on_cpu(model, *args, **kwargs):
        assert all(parameter.is_cpu for parameter in model.parameters())
        no_cuda = mock.patch("torch.cuda._is_compiled", lambda: False)
        with torch.overrides._pop_mode_temporarily(), no_cuda:
            return export(model, *args, **kwargs)

    return export_on_cpu
