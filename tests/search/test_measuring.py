"""Sensitivities against what `compress` really does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import runner
from runner.compression.format.file import describe
from runner.data.batches import Batches
from runner.search import probes, record, saved_tensors, sensitivity
from runner.search.cache import MeasurementCache
from runner.search.divergence import BROKEN, FloatReference
from runner.search.units import RecipeBuilder, find_units, uncovered_units
from runner.workload.logits import OutputFormat

RULES = [
    runner.ModuleOptimizationConfig.from_dict(rule)
    for rule in (
        {"quantize": {"bits": 4}},
        {"quantize": {"bits": 4, "algorithm": "gptq"}},
        {"quantize": {"bits": 6, "per_channel": False}},
        {"quantize": {"bits": 8, "activation_bits": 8}},
        {"prune": {"sparsity": 0.3}, "palettize": {"bits": 5}},
    )
]


class Mixed(nn.Module):
    """A tied head, attention, a grouped and a transposed convolution, and a layer never used."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.grouped = nn.Conv1d(16, 32, 3, groups=2)
        self.up = nn.ConvTranspose1d(32, 16, 3)
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.table.weight
        self.spare = nn.Linear(16, 16)

    def forward(self, ids):
        x = self.table(ids)
        x = x + self.attention(x, x, x)[0]
        return self.head(self.up(self.grouped(x.mT).relu()).mT)


def seeded(make):
    torch.manual_seed(0)
    return make().eval()


def probe_data(batches):
    train = Batches(source=batches, seed=0)
    return probes.ProbeData(
        train=train,
        calibration=train.head(4),
        inputs=lambda batch: batch,
        outputs=OutputFormat("logits", -1),
    )


def measured(model, batches, folder):
    units = find_units(model)
    return units, sensitivity.measure(
        model, units, RULES, probe_data(batches), MeasurementCache(folder)
    )


def divergence(before, after, batches):
    with torch.no_grad():
        p, q = (
            model(torch.cat(batches)).flatten(0, -2).log_softmax(1) for model in (before, after)
        )
    return float(F.kl_div(q.double(), p.double(), log_target=True, reduction="batchmean"))


def assert_true_to_compress(make, batches, folder, factor, skip=()):
    model = seeded(make)
    units, table = measured(model, batches, folder)
    assert all(map(torch.equal, model.state_dict().values(), seeded(make).state_dict().values()))
    for unit, options in zip(units, table, strict=True):
        for option in options:
            if option.rule and unit.names[0] not in skip:
                chosen = {unit: runner.ModuleOptimizationConfig.from_dict(option.rule)}
                recipe = RecipeBuilder(model, runner.OptimizationConfig()).with_choices(chosen)
                packed = runner.compress(seeded(make), recipe, batches[:4])
                real = divergence(model, packed, batches[4:])
                assert real / factor < option.divergence < real * factor, (unit.names, option)
                runner.save(packed, folder / "m.safetensors")
                row = next(r for r in describe(folder / "m.safetensors") if r.name in unit.names)
                module = model.get_submodule(row.name)
                biases = sum(p.nbytes for p in module.parameters(recurse=False) if p.dim() == 1)
                assert option.bytes == pytest.approx(row.bytes - biases, rel=0.03, abs=120)
    return units, table


def test_every_kind_of_layer_is_measured_as_it_compresses(tmp_path):
    torch.manual_seed(1)
    batches = list(torch.randint(40, (12, 8, 10)))
    units, table = assert_true_to_compress(Mixed, batches, tmp_path, 1.6, skip=["spare"])
    by_name = dict(zip((unit.names for unit in units), table, strict=True))
    assert ("table", "head") in by_name and len(by_name) == 6
    # The score may depend on a layer that the forward does not, so it is never free to ruin.
    assert all(o.divergence > 0 and not o.probed for o in by_name["spare",] if o.rule)


def test_estimates_from_sampled_rows_and_one_probe_are_close(tmp_path, monkeypatch):
    def make():
        model = nn.Sequential(nn.Linear(64, 4000), nn.ReLU(), nn.Linear(4000, 10))
        model[2].weight.data *= torch.rand(4000) ** 4 * 5
        return model

    monkeypatch.setattr(probes, "_MAX_PROBES", 1)
    monkeypatch.setattr(probes, "_MAX_COLUMNS", 100)
    torch.manual_seed(1)
    batches = list(torch.randn(12, 32, 64) @ torch.randn(64, 64).mul(0.7 ** torch.arange(64)).T)
    _, table = assert_true_to_compress(make, batches, tmp_path, 2, skip=["2"])
    assert "gptq" in str(table[0]) and "gptq" not in str(table[1])


def test_model_runs_grow_linearly_with_depth_and_are_not_repeated(tmp_path):
    batches, counts = list(torch.randn(6, 8, 8)), []
    for depth, folder in ((2, "a"), (4, "b"), (6, "c"), (6, "c")):
        model, calls = (
            seeded(lambda d=depth: nn.Sequential(*(nn.Linear(8, 8) for _ in range(d)))),
            [],
        )
        model.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        measured(model, batches, tmp_path / folder)
        counts.append(len(calls))
    assert all(
        0 < more <= 2 * len(RULES) * 6 for more in (counts[1] - counts[0], counts[2] - counts[1])
    )
    assert counts[3] == 0


def test_a_deep_model_shares_probes_and_their_sum_is_true(tmp_path, monkeypatch):
    class Residual(nn.Linear):
        def forward(self, x):
            return x + 0.3 * super().forward(x)

    def make():
        return nn.Sequential(*(Residual(16, 16) for _ in range(12)))

    monkeypatch.setattr(probes, "_MAX_PROBES_IN_ALL", 4)
    monkeypatch.setattr(sensitivity, "_MAX_POOLS", 3)
    runs, probe = [], probes.SensitivityProber.probe
    monkeypatch.setattr(
        probes.SensitivityProber, "probe", lambda *args: runs.append(1) or probe(*args)
    )
    torch.manual_seed(1)
    model, batches = seeded(make), list(torch.randn(12, 32, 16))
    table = sensitivity.measure(
        model, find_units(model), RULES[:3], probe_data(batches), MeasurementCache(tmp_path)
    )
    assert len(runs) == 3

    rule = RULES[0].as_dict()
    predicted = sum(o.divergence for options in table for o in options if o.rule == rule)
    packed = runner.compress(seeded(make), runner.OptimizationConfig(RULES[0]), batches[:4])
    assert predicted == pytest.approx(divergence(model, packed, batches[4:]), rel=0.4)


def test_a_backward_pass_from_disk_gives_the_same_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_tensors, "_MEMORY_BYTES", 0)
    model, ids = seeded(Mixed), torch.randint(40, (4, 10))
    used = [value for name, value in model.named_parameters() if "spare" not in name]
    expected = torch.autograd.grad(model(ids).square().sum(), used)

    with saved_tensors.saving_to_disk(tmp_path):
        outputs = model(ids)
        loss = outputs.square().sum()
    outputs.data.zero_()  # Only a copy on disk still has them.
    torch.testing.assert_close(torch.autograd.grad(loss, used), expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("classes", [1, 10, 3000])
def test_the_divergence_is_kullback_leibler(classes):
    model, batches = seeded(lambda: nn.Linear(8, classes)), list(3 * torch.randn(2, 50, 8))
    reference = FloatReference(model, batches, OutputFormat("logits", -1))
    squashed = nn.Sequential(model, nn.Sigmoid() if classes == 1 else nn.Softmax(1))
    of_probabilities = FloatReference(squashed, batches, OutputFormat("probabilities", -1))
    assert reference.divergence() == 0
    before = model(torch.cat(batches)).detach()
    model.weight.data += 0.03 * torch.randn_like(model.weight)
    after = model(torch.cat(batches)).detach()
    kind = torch.distributions.Bernoulli if classes == 1 else torch.distributions.Categorical
    exact = torch.distributions.kl_divergence(kind(logits=before), kind(logits=after)).mean()
    assert reference.divergence() == pytest.approx(float(exact), rel=0.05)
    assert of_probabilities.divergence() == pytest.approx(float(exact), rel=0.05)
    model.weight.data.fill_(torch.nan)
    assert reference.divergence() == BROKEN


def test_a_model_without_gradients_is_still_probed(tmp_path):
    class Stopped(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    batches = list(torch.randn(12, 16, 16))
    assert_true_to_compress(lambda: Stopped(nn.Linear(16, 16)), batches, tmp_path, 1.5)


def test_own_rules_hold_beside_the_choices_and_survive_the_file(tmp_path):
    model, int8, int4 = Mixed(), RULES[3], RULES[0]
    fixed = runner.OptimizationConfig(
        module_type_configs={"Linear": int8}, module_name_configs={"u*": None}
    )
    units = uncovered_units(model, fixed)
    assert [unit.names for unit in units] == [("attention",), ("grouped",)]
    recipe = RecipeBuilder(model, fixed).with_choices(dict.fromkeys(units, int4))
    rules = {name: recipe.get_module_config(name, m) for name, m in model.named_children()}
    assert rules == dict(table=int8, attention=int4, grouped=int4, up=None, head=int8, spare=int8)  # noqa: C408
    assert recipe.get_module_config("attention.out_proj", model.attention.out_proj) == int8

    for name in ("0", "1.0", "null", "", "a: b", "größe", "x" * 200):
        recipe.set_module_name(name, int4)
    record.write_recipe(
        tmp_path, recipe, record.Budget(max_drop=1, max_bytes=None, minimize="size"), "auto"
    )
    assert runner.OptimizationConfig.from_yaml(tmp_path / "recipe.yaml") == recipe
