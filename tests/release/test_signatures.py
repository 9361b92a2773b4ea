"""A call that the release took still binds, and means the same. New optional parts are fine."""

import inspect
import json
import shutil
import typing
from inspect import Parameter
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn

import runner
from runner.compression import methods
from tests.command import run
from tests.release.commands import SMALL

# As commit 6d78b0e has them, without `self`. `...` is a default that each call makes anew.
CALLS = """
change_mode(mode)
compose(overrides=(), config_dir=None)
compress(model, config, calibration=None, *, loss=None)
convert(model, mode, *, example=None)
kernel_report(model)
load(path, model)
pause_wrapping()
register_kernel(name)
register_method(name)
save(model, path, *, metadata=None)

Runner(config)
Runner.train(**trainer_arguments)
Runner.optimize()
Runner.test()
Runner.predict()
Runner.export()
Runner.benchmark()

OptimizationConfig(global_config=None, module_type_configs=None, module_name_configs=None, \
finetune=None, *, path="optimization")
OptimizationConfig.from_dict(data, path="optimization")
OptimizationConfig.from_yaml(source)
OptimizationConfig.as_dict()
OptimizationConfig.set_global(config)
OptimizationConfig.set_module_type(module_type, config)
OptimizationConfig.set_module_name(name, config)
OptimizationConfig.get_module_config(name, module)
OptimizationConfig.match(name, module)
OptimizationConfig.all_rules()
OptimizationConfig.conflicts()

ModuleOptimizationConfig(**methods)
ModuleOptimizationConfig.from_dict(data, path="module config")
ModuleOptimizationConfig.from_yaml(source)
ModuleOptimizationConfig.as_dict()

OptimizationCallback(config, calibration=None)
OptimizationCallback.setup(trainer, pl_module, stage)
OptimizationCallback.on_fit_start(trainer, pl_module)
OptimizationCallback.on_train_start(trainer, pl_module)
OptimizationCallback.on_train_batch_start(trainer, pl_module, batch, batch_idx)
OptimizationCallback.on_train_end(trainer, pl_module)
OptimizationCallback.teardown(trainer, pl_module, stage)
OptimizationCallback.on_exception(trainer, pl_module, error)

TrainerArgumentsCache(**args)
TrainerArgumentsCache.update(**args)
TrainerArgumentsCache.unset(key)
TrainerArgumentsCache.changes(**args)
TrainerArgumentsCache.requires_update(**args)
TrainerArgumentsCache.get_trainer_constructor_args()

RuntimeMode.available_values()
RuntimeMode.list_of_names()
RuntimeMode.from_string(name)
RuntimeMode.is_single_mode(value)
RuntimeMode.is_combined_mode(value)
RuntimeMode.mode_compatible(required, provided)
RuntimeMode.is_supported_by(provided)

PackedWeight(*, shape, axis=0, dtype=torch.float32, bits, codes=None, values=None, table=None, \
table_rows=None, scale=None, zero_point=None, group_size=None, mask=None)
PackedWeight.matrix()
PackedWeight.dequantize()
PackedWeight.nearest(matrix)
PackedWeight.masked(mask)
PackedWeight.problem(rows, columns)
PackedWeight.to(device)

Kernel(layer)
Kernel.refusal(layer)
Kernel.forward(x)
Kernel.packed()
Kernel.fuse(modules, kernels)

Evidence(hessian=None, sensitivity=None, memo=...)

Method.needs()
Method.objection(layer)
Method.substitute(layer)
Method.shared()

Pruner.mask(matrix, sparsity, layer)
Pruner.prune(matrix, sparsity, layer, evidence)
Pruner.sparsity_at(progress)
Pruner.share_out(sparsity, matrices, layers)

Codec.encode(matrix, state)
Codec.allocate(layer)
Codec.fit(matrix, state, evidence)
Codec.update(matrix, state)
Codec.simulate(matrix, state)
Codec.active(progress)
Codec.freezes_batch_norm(progress)
Codec.input_transform()
Codec.side_bytes(layer)
"""
# These are called on the class.
UNBOUND = {
    *("from_dict", "from_yaml", "get_trainer_constructor_args", "refusal", "fuse"),
    *("available_values", "list_of_names", "from_string"),
    *("is_single_mode", "is_combined_mode", "mode_compatible"),
}
NAMES = """
Codec Kernel ModuleOptimizationConfig OptimizationCallback OptimizationConfig PackedWeight Pruner
Runner RuntimeMode TrainerArgumentsCache UserError change_mode compose compress convert
kernel_report load pause_wrapping register_kernel register_method save
"""
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
OPEN_ENDED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def current_parameters(path):
    name, _, member = path.partition(".")
    owner = getattr(methods if name in ("Evidence", "Method") else runner, name)
    parameters = list(
        inspect.signature(getattr(owner, member) if member else owner).parameters.values()
    )
    if member:
        takes_self = inspect.isfunction(inspect.getattr_static(owner, member))
        assert takes_self == (member not in UNBOUND)
        return parameters[takes_self:]
    return parameters


@pytest.mark.parametrize(
    "call", list(filter(None, CALLS.splitlines())), ids=lambda c: c.split("(")[0]
)
def test_a_released_call_still_binds(call):
    path, _, listed = call.removesuffix(")").partition("(")
    released = inspect.signature(eval(f"lambda {listed}: None", {"torch": torch})).parameters
    current = {parameter.name: parameter for parameter in current_parameters(path)}

    positions = [name for name, old in released.items() if old.kind in BY_POSITION]
    assert [name for name, new in current.items() if new.kind in BY_POSITION][
        : len(positions)
    ] == positions
    for name, old in released.items():
        if old.kind in OPEN_ENDED:
            assert old.kind in [new.kind for new in current.values()]
            continue
        new = current[name]
        assert new.kind in (old.kind, Parameter.POSITIONAL_OR_KEYWORD), name
        if old.default is ...:
            assert new.default is not Parameter.empty, name
        elif old.default is not Parameter.empty:
            assert new.default == old.default, name
    for name in current.keys() - released.keys():
        assert current[name].default is not Parameter.empty or current[name].kind in OPEN_ENDED, (
            name
        )


def test_the_released_names_are_public():
    assert set(NAMES.split()) <= set(runner.__all__)
    assert set(NAMES.split()) <= set(dir(runner))


def test_classes_keep_their_bases_and_ask_no_more_of_a_subclass():
    assert issubclass(runner.UserError, ValueError)
    assert issubclass(runner.OptimizationCallback, lightning.Callback)
    assert issubclass(methods.State, nn.Module)
    assert (methods.Codec, methods.Pruner) == (runner.Codec, runner.Pruner)
    assert issubclass(runner.Codec, methods.Method) and issubclass(runner.Pruner, methods.Method)
    assert runner.Codec.__abstractmethods__ <= {"encode"}
    assert runner.Pruner.__abstractmethods__ <= {"mask"}
    assert not inspect.isabstract(runner.Kernel)
    assert {"hessian", "sensitivity", "inputs"} <= set(typing.get_args(methods.Need))


def test_constants_keep_their_values():
    modes = {"RAW": 0, "DEFAULT": 1, "CPU": 2, "GPU": 4, "INFERENCE_AUTO": 8}
    assert {name: runner.RuntimeMode[name] for name in modes} == modes
    assert runner.RuntimeMode(2) + runner.RuntimeMode.GPU == 6
    kernel = {"modes": 10, "priority": 0, "transforms_input": False, "computes": True}
    assert {name: getattr(runner.Kernel, name) for name in kernel} == kernel


def test_objects_keep_their_attributes(tmp_path):
    job = runner.Runner(runner.compose([f"output_root={tmp_path}"]))
    assert (job.directory.parent, job.trainer_builds) == (tmp_path, 0)

    cache = runner.TrainerArgumentsCache(max_epochs=3)
    assert (cache.args, cache.is_trainer_args_identical) == ({"max_epochs": 3}, False)

    config = runner.OptimizationConfig({"quantize": {"bits": 4}}, {"Linear": None}, {"head": None})
    assert config.global_config.methods["quantize"].bits == 4
    assert config.module_type_configs == {"Linear": None}
    assert config.module_name_configs == {"head": None}
    assert config.path == "optimization"
    assert runner.OptimizationCallback(config).config is config
    finetune = {"epochs": 0, "from_start": False, "lr": None, "optimizer": None, "scheduler": None}
    finetune |= {"distillation": 0.0, "temperature": 2.0}
    assert {name: getattr(config.finetune, name) for name in finetune} == finetune

    model = runner.compress(nn.Linear(4, 4), config.from_dict({"global_config": {"prune": {}}}))
    choice = runner.kernel_report(model)[""]
    assert choice.kernel is None and "default mode" in choice.reason


def test_hooks_receive_the_released_fields(tmp_path):
    """Through the command, because nothing takes a registered method or kernel back."""
    shutil.copy(Path(__file__).with_name("spy.py"), tmp_path)
    recipe = "optimization=int8", "+optimization.module_name_configs.fc1.spy={}"
    run(tmp_path, *SMALL, *recipe, "plugins=[spy]", "runtime.mode=cpu")
    seen = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert seen["layer"] == {
        **{"kind": "linear", "shape": [8, 64], "axis": 0},
        **{"rows": 8, "columns": 64, "kernel_size": 1, "hidden_input": None},
    }
    assert seen["state"] == {"progress": 1.0, "mask": None, "own": [3], "layer": "linear"}
    assert seen["evidence"] == {"hessian": [1, 64, 64], "sensitivity": [8, 64], "memo": {}}
    assert seen["kernel_layer"] == {"module": 10, "kind": "linear", "shared": {}}
    assert seen["packed"] == {
        **{"shape": [10, 8], "axis": 0, "dtype": "torch.float32", "bits": 8, "codes": [10, 8]},
        **{"scale": [10, 1], "zero_point": [1, 1], "group_size": None, "mask": None},
        **{"values": None, "table": None, "table_rows": None},
    }
    assert seen["input"].pop("scale") > 0
    assert seen["input"] == {"kind": "static", "zero_point": 0, "threshold": 0.0, "pad_value": 0.0}
