"""Folded parametrizations and raw weights: what the passes find, and how `load` repeats it."""

import copy
import pickle
from functools import partial
from pathlib import Path

import attrs
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import runner
from runner import OptimizationConfig, UserError
from runner.compression.attached.shadow import stacks_of
from runner.compression.attached.weights import compressed_weights
from runner.compression.format import manifest
from runner.compression.lifecycle import attach
from runner.compression.recipe.plan import make_plan
from runner.compression.tensor.packed import from_matrix, to_matrix
from tests.compression.zoo import everywhere, normal
from tests.project.unusual import Experts, Mixed, Normed, Raw

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")

IMAGES = normal(6, 1, 8, 8)
INT8 = everywhere(quantize={"bits": 8})
SAMPLES = Path(__file__).parents[1] / "samples"
WRAPPERS = {
    "weight_norm": parametrizations.weight_norm,
    "old weight_norm": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "prune": partial(prune.l1_unstructured, name="weight", amount=0.5),
}


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def axes(model):
    return {weight.parameter: weight.packed.axis for weight in compressed_weights(model)}


def plan_of(model, recipe=INT8, **options):
    return make_plan(model, OptimizationConfig.from_dict(recipe), has_calibration=True, **options)


def assert_untouched(model, state, outputs):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model(IMAGES), outputs)
    model.load_state_dict(state)


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_parametrized_layer_is_folded_and_loads_into_a_fresh_instance(name, tmp_path):
    model = Normed(WRAPPERS[name]).eval()
    expected = model(IMAGES)
    runner.compress(model, INT8)
    assert 0 < error(model(IMAGES), expected) < 0.02
    assert set(dict(model.second.named_parameters())) == {"weight", "bias"}

    runner.save(model, path := tmp_path / "m.safetensors")
    assert path.stat().st_size < 1.3 * sum(p.numel() for p in model.parameters())
    loaded = runner.load(path, Normed(WRAPPERS[name]).eval())
    assert torch.equal(loaded(IMAGES), model(IMAGES))
    runner.save(pickle.loads(pickle.dumps(loaded)), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_folding_spares_copies_frozen_weights_and_layers_without_a_rule():
    model = Normed().eval()
    model.first.requires_grad_(False)
    twin = copy.deepcopy(model)
    expected = twin(IMAGES)
    runner.compress(model, INT8 | {"module_name_configs": {"second": None}})
    assert not model.first._parameters["weight"].requires_grad
    assert nn.utils.parametrize.is_parametrized(model.second)
    assert torch.equal(twin(IMAGES), expected)


def test_a_parametrized_recurrent_layer_is_folded():
    for wrap in (nn.utils.weight_norm, parametrizations.weight_norm):
        layer = wrap(nn.GRU(8, 8), "weight_hh_l0")
        expected, _ = layer(IMAGES[:, 0])
        runner.compress(layer, INT8)
        assert set(stacks_of(layer)) == {"weight_ih_l0", "weight_hh_l0"}
        assert 0 < error(layer(IMAGES[:, 0])[0], expected) < 0.02


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_plan_a_failed_calibration_and_a_refused_file_change_nothing(name, tmp_path):
    other = Normed(WRAPPERS[name])
    other.head = nn.Linear(96, 3)
    runner.save(runner.compress(other, INT8), path := tmp_path / "m.safetensors")
    model = Normed(WRAPPERS[name]).eval()
    before = copy.deepcopy(model.state_dict()), model(IMAGES)

    assert "folded" in plan_of(model).modules[0].note
    assert_untouched(model, *before)
    with pytest.raises(UserError, match="NaN"):
        runner.compress(model, everywhere(quantize={"activation_bits": 8}), [IMAGES * torch.nan])
    assert_untouched(model, *before)
    with pytest.raises(UserError, match="has shape"):
        runner.load(path, model)
    assert_untouched(model, *before)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"": [{"edit": "os.system"}]}, "needs the edit 'os.system'"),
        ({"": [{"edit": "raw_weight", "parameter": "experts", "axis": 7}]}, "out of range"),
        ({"": [{"edit": "raw_weight", "parameter": "forward", "axis": 0}]}, 'no matrix "forward"'),
        ({"gone": [{"edit": "fold"}]}, '"gone" is not in the model'),
    ],
)
def test_a_wrong_edit_is_refused(edits, message, tmp_path):
    records, tensors = manifest.read(SAMPLES / "packed_v2.safetensors")
    edits = {"first": records.edits["first"], **edits}
    manifest.write(path := tmp_path / "m", attrs.evolve(records, edits=edits), tensors)
    model = Mixed()
    before = copy.deepcopy(model.state_dict()), model(IMAGES)
    with pytest.raises(UserError, match=message):
        runner.load(path, model)
    assert_untouched(model, *before)


@pytest.mark.parametrize(
    ("name", "compressed"), [("packed_v2", {"", "first", "rnn", "head"}), ("mixed_v1", {"head"})]
)
def test_the_samples_load(name, compressed):
    path = SAMPLES / f"{name}.safetensors"
    model = runner.load(path, Mixed())
    assert {weight.name for weight in compressed_weights(model)} == compressed
    expected = torch.tensor(manifest.read(path)[0].metadata["outputs"])
    torch.testing.assert_close(model(torch.eye(8)[None, None])[0], expected)


def test_a_checkpoint_of_the_first_release_keeps_its_float_layers():
    began = Mixed()
    attach(began, plan_of(began, {"module_name_configs": {"head": INT8["global_config"]}}))
    state = began.state_dict()
    model = Mixed()
    attach(model, plan_of(model, batches=[IMAGES], saved_keys=state))
    model.load_state_dict(state)
    assert torch.equal(model(IMAGES), began(IMAGES))


@pytest.mark.parametrize("calibration", [lambda: [IMAGES], lambda: iter([(IMAGES, None)])])
def test_only_parameters_that_a_call_multiplies_by_are_weights(calibration, tmp_path):
    model = Raw()
    expected = model(IMAGES)
    runner.compress(model, everywhere(quantize={"activation_bits": 8}), calibration())
    assert axes(model) == {"filters": 0, "matrix": 0, "weight": 0}
    assert model.training and 0 < error(model(IMAGES), expected) < 0.03
    runner.save(model, path := tmp_path / "m.safetensors")
    assert torch.equal(runner.load(path, Raw())(IMAGES), model(IMAGES))


def test_without_a_batch_nothing_is_guessed():
    assert axes(runner.compress(Raw(), INT8)) == {"weight": 0}
    by_class = {"module_type_configs": {Raw: INT8["global_config"]}}
    with pytest.raises(UserError, match="no calibration batch showed"):
        runner.compress(Raw(), by_class)
    assert set(axes(runner.compress(Raw(), by_class, [IMAGES]))) == {"filters", "matrix"}


class Uses(nn.Module):
    def __init__(self, shape, use):
        super().__init__()
        self.weights = nn.ParameterList([normal(*shape)])
        self.use = use

    def forward(self, x):
        return self.use(x, self.weights[0])


@pytest.mark.parametrize(
    ("shape", "use", "axis"),
    [
        ((4, 4), lambda x, w: x @ w, 1),
        ((4, 4), lambda x, w: x @ w.T, 0),
        ((4, 4), lambda x, w: F.linear(x, w.to(torch.float64).t().float()), 1),
        ((4, 4, 4), lambda x, w: F.conv1d(x, w), 0),
        ((4, 4, 4), lambda x, w: F.conv_transpose1d(x, w), 1),
        ((4, 4, 4), lambda x, w: F.linear(x, w[torch.tensor(1)]), -2),
        ((4, 4, 4), lambda x, w: x @ w.transpose(-2, -1), -2),
        ((4, 4, 4), lambda x, w: torch.bmm(w[torch.tensor([0, 0, 3, 1])], x[..., None]), -2),
        ((4, 4, 4), lambda x, w: x @ w[2], -1),
        ((4, 4, 4), lambda x, w: x @ w[:, 2], None),
        ((4, 4), lambda x, w: F.linear(x, w.exp()), None),
        ((4, 4), lambda x, w: F.linear(w, x), None),
    ],
)
def test_the_use_tells_the_axis(shape, use, axis):
    model = runner.compress(Uses(shape, use), INT8, [normal(4, 4)])
    assert axes(model).get("0") == axis


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_stack_has_the_rows_of_each_matrix_in_turn(axis):
    stack = normal(3, 4, 5)
    rows = torch.cat([to_matrix(expert, axis + 2) for expert in stack])
    assert torch.equal(to_matrix(stack, axis), rows)
    assert torch.equal(from_matrix(rows, (3, 4, 5), axis), stack)


@pytest.mark.parametrize("method", [{"quantize": {}}, {"palettize": {"bits": 8}}])
def test_each_expert_gets_scales_of_its_own(method, tmp_path):
    model = Experts()
    model.down.data[0] *= 1e-3
    small = model.down[0].detach().clone()
    runner.compress(model, everywhere(**method), [IMAGES])
    assert axes(model) == {"up": -2, "down": -1}
    if "quantize" in method:
        assert error(model.down[0], small) < 0.01
    runner.save(model, path := tmp_path / "m.safetensors")
    assert torch.equal(runner.load(path, Experts())(IMAGES), model(IMAGES))
