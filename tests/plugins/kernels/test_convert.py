import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import runner
from runner import registry
from runner.compression.runtime import convert as conversion
from runner.compression.runtime.convert import kernel_report
from runner_plugins.kernels import native
from tests.compression.zoo import everywhere, mlp, token_batches, zoo
from tests.plugins.kernels.layers import assert_same_weights
from tests.plugins.kernels.memory import held_bytes

INT4 = everywhere(quantize={"bits": 4, "group_size": 32, "symmetric": False})
# One recipe for each built-in CPU kernel.
RECIPES = {
    "binary": everywhere(binarize={"inputs": "sign"}),
    "int8": everywhere(quantize={"bits": 8, "activation_bits": 8}),
    "weight_only": INT4,
    "sparse": everywhere(prune={"sparsity": 0.8}),
    "palette_gather": everywhere(palettize={"bits": 5}),
}
STACKED = everywhere(prune={"sparsity": 0.5}, palettize={"bits": 3})
X = torch.randn(5, 16, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.usefixtures("built")


def small(recipe=INT4):
    return runner.compress(mlp(), recipe, [X])


def kernels_of(model):
    return {choice.kernel for choice in kernel_report(model).values()}


@pytest.fixture(params=["cpu", "inference_auto", "gpu on the cpu", "gpu"])
def mode(request, monkeypatch):
    if request.param == "gpu on the cpu":
        monkeypatch.setattr(conversion, "_find_gpu", lambda model: torch.device("cpu"))
    elif request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return request.param.split()[0]


@pytest.mark.parametrize("recipe", [*RECIPES.values(), STACKED], ids=[*RECIPES, "stacked"])
@torch.no_grad()
def test_every_layer_kind_there_and_back(recipe, mode, tmp_path):
    batches = token_batches()
    reference = runner.compress(zoo(transposed_linear=False), recipe, batches)
    model = runner.convert(copy.deepcopy(reference), mode)
    device = model.norm.weight.device
    reference.to(device)
    # Layer by layer, because a rounded input turns the last digit of a sum into a whole step.
    seen = []
    for name, layer in reference.named_modules():
        if name in kernel_report(model) and not isinstance(layer, nn.MultiheadAttention):
            layer.register_forward_pre_hook(lambda m, a, n=name: seen.append([n, a]), prepend=True)
            layer.register_forward_hook(lambda m, a, y: seen[-1].append(y))
    expected = reference(batches[0].to(device))
    assert len(seen) == 13
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for name, args, y in seen:
            torch.testing.assert_close(each.get_submodule(name)(*args), y, atol=1e-4, rtol=1e-4)
    assert all(bool(c.kernel) != bool(c.reason) for c in kernel_report(model).values())
    assert torch.equal(model.head.weight, reference.head.weight)
    assert_same_weights(model, reference)
    runner.save(model, tmp_path / "converted")
    runner.save(reference, tmp_path / "reference")
    assert (tmp_path / "converted").read_bytes() == (tmp_path / "reference").read_bytes()

    runner.convert(model, runner.RuntimeMode.DEFAULT)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(batches[0].to(device)), expected)
    assert model.head._parameters["weight"] is model.embed._parameters["weight"]


@pytest.mark.parametrize("kernel", RECIPES)
@pytest.mark.parametrize(
    "x", [X[:, :15], X.double(), X.half(), X.long(), X[0, 0], X.to("meta")], ids=list("abcdef")
)
def test_a_wrong_input_never_reaches_c(kernel, x, calls):
    model = runner.convert(small(RECIPES[kernel]), "cpu")
    assert kernels_of(model) == {kernel}
    with pytest.raises(ValueError, match=r"takes float32 \[..., 16\] on the CPU"):
        model(x)
    assert not calls


@pytest.mark.parametrize(
    ("recipe", "bits"),
    [
        (RECIPES["binary"], 1),
        (everywhere(binarize={"inputs": None}), 1),
        (INT4, 4),
        (everywhere(palettize={"bits": 4}), 4),
        (everywhere(quantize={"bits": 8}), 8),
        (RECIPES["int8"], 8),
    ],
)
def test_a_model_loaded_for_the_cpu_holds_little_more_than_its_codes(recipe, bits, tmp_path):
    layer = runner.compress(nn.Linear(1024, 128), recipe, [torch.randn(2, 1024)])
    runner.save(layer, tmp_path / "file")
    with runner.change_mode("cpu"):
        loaded = runner.load(tmp_path / "file", nn.Linear(1024, 128))
    assert held_bytes(layer) > 4 * 1024 * 128
    for model in (loaded, copy.deepcopy(loaded)):
        assert 1 <= held_bytes(model) / (1024 * 128 * bits / 8) <= 1.3


def test_gpu_mode_keeps_weights_packed(monkeypatch):
    monkeypatch.setattr(conversion, "_find_gpu", lambda model: torch.device("cpu"))
    model = nn.Sequential(nn.Embedding(256, 64), nn.Conv1d(64, 64, 4))
    runner.convert(runner.compress(model, everywhere(quantize={"bits": 4})), "gpu")
    assert kernels_of(model) == {"unpacking", "unpacking_rows"}
    assert held_bytes(model) <= 1.3 * 2 * 256 * 64 / 2
    assert model[0](torch.zeros(0, 3, dtype=torch.long)).shape == (0, 3, 64)


def test_gpu_mode_without_cuda_says_so_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = runner.convert(small(), "cpu")
    with pytest.raises(ValueError, match="needs a CUDA device"):
        runner.convert(model, "gpu")
    assert kernels_of(model) == {"weight_only"}


def test_raw_models_can_not_be_switched():
    with runner.pause_wrapping():
        raw = small()
    with pytest.raises(ValueError, match="raw mode"):
        runner.convert(copy.deepcopy(raw), "cpu")
    both = runner.convert(nn.ModuleDict({"raw": raw, "free": small()}), "cpu")
    assert (kernels_of(both.raw), kernels_of(both.free)) == ({None}, {"weight_only"})


def test_a_converted_model_refuses_what_would_go_wrong_silently():
    model = runner.convert(small(), "cpu")
    with pytest.raises(ValueError, match="no gradient"):
        model(X.clone().requires_grad_()).sum().backward()
    with pytest.raises(ValueError, match="would not see new weights"):
        model.load_state_dict(mlp(seed=1).state_dict())
    with pytest.raises(Exception, match="can't be traced or exported"):
        torch.export.export(model, (X,))
    runner.convert(model, "default").load_state_dict(mlp(seed=1).state_dict())
    model(X).sum().backward()
    assert model.fc._parameters["weight"].grad.any()


def test_training_never_skips_a_kernels_weights_silently():
    model = nn.Sequential(runner.convert(small(), "cpu"), nn.LazyLinear(1))
    with pytest.raises(ValueError, match="no gradient"):
        model(X).sum().backward()
    model.zero_grad()
    model[0].requires_grad_(False)
    model(X).sum().backward()
    assert model[1].weight.grad.any()


def test_tied_layers_can_be_converted_one_by_one():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    expected = runner.compress(model, INT4)(X)
    for layer in model:
        runner.convert(layer, "cpu")
    assert kernels_of(model) == {"weight_only"}
    torch.testing.assert_close(model(X), expected)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_without_memory_never_reaches_c():
    model = runner.convert(small(), "cpu")
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(ValueError, match="FakeTensor"):
        model(torch.ones(2, 16))


@torch.no_grad()
def test_torch_compile_calls_the_kernels(calls):
    compiled = torch.compile(runner.convert(small(), "cpu"), backend="eager")
    torch.testing.assert_close(compiled(X), small()(X))
    assert calls == {"linear": 2}


def test_layers_without_a_kernel_say_why():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = [
        Doubled(4, 4),
        nn.Linear(4, 4).double(),
        nn.Conv2d(4, 4, 1),
        nn.MultiheadAttention(4, 1),
    ]
    report = kernel_report(runner.convert(runner.compress(nn.ModuleList(layers), INT4), "cpu"))
    reasons = [
        "forward of its own",
        "not float32",
        "not for convolutions",
        *["attention reads"] * 2,
    ]
    for choice, reason in zip(report.values(), reasons, strict=True):
        assert choice.kernel is None and reason in choice.reason


def test_without_the_c_library_the_model_runs_and_says_what_is_slower(monkeypatch, caplog):
    monkeypatch.setattr(native, "find_spec", lambda name: None)
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    model = runner.convert(small(), "cpu")
    assert torch.equal(model(X), small()(X))
    assert "not built" in kernel_report(model)["fc"].reason and "float speed" in caplog.text


def test_an_instruction_set_that_does_not_run_here_is_refused(monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, "mmx")
    with pytest.raises(ValueError, match=r"mmx does not run here.*portable"):
        native.isa.__wrapped__()


@pytest.mark.parametrize("kernel", RECIPES)
def test_threads_do_not_change_the_answer(kernel):
    x = torch.randn(70, 200)
    model = runner.convert(runner.compress(nn.Linear(200, 150), RECIPES[kernel], [x]), "cpu")
    expected = model(x)
    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(model, [x] * 4))
    torch.set_num_threads(3)
    try:
        assert torch.equal(model(x), expected)
    finally:
        torch.set_num_threads(1)


class TestUsersKernels:
    @pytest.fixture
    def kernel(self, monkeypatch):
        monkeypatch.setattr(registry.kernels, "_entries", dict(registry.kernels._entries))

        @runner.register_kernel("mine")
        class Mine(runner.Kernel):
            @classmethod
            def refusal(cls, layer):
                return "too narrow" if layer.packed.shape[0] < 8 else None

            def __init__(self, layer):
                self.weight, self.bias = layer.packed.dequantize(), layer.module.bias

            def forward(self, x):
                return x @ self.weight.t() + self.bias

        return Mine

    def test_it_comes_before_the_built_in_ones(self, kernel):
        reference = small(RECIPES["int8"])
        model = runner.convert(copy.deepcopy(reference), "cpu")
        assert [choice.kernel for choice in kernel_report(model).values()] == ["mine", "int8"]
        torch.testing.assert_close(model.fc(input=X), reference.fc(X))
        assert_same_weights(model, reference)

    def test_it_only_serves_its_modes_and_never_raw(self, kernel):
        kernel.modes = runner.RuntimeMode.GPU
        assert kernels_of(runner.convert(small(), "cpu")) == {"weight_only"}
        kernel.modes = runner.RuntimeMode.RAW
        with pytest.raises(ValueError, match="no kernel serves raw"):
            runner.convert(small(), "cpu")

    def test_a_failure_leaves_the_reference(self, kernel):
        kernel.refusal = lambda layer: 1 / 0 if layer.packed.shape[0] < 8 else None
        model = small()
        with pytest.raises(ZeroDivisionError):
            runner.convert(model, "cpu")
        assert kernels_of(model) == {None} and torch.equal(model(X), small()(X))
