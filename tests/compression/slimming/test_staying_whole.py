"""What can't be proved safe stays whole, with the reason."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from runner.compression.slimming.coupling import find_channels
from tests.compression.slimming.masking import assert_sliced_equals_masked, randomized

X = torch.randn(2, 5, 6)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first = nn.Linear(6, 16)
        self.second = nn.Linear(16, 16)
        self.head = nn.Linear(16, 3)
        self.register_buffer("table", torch.ones(16), persistent=False)
        self.function = function

    def forward(self, x):
        return self.head(self.second(self.function(self, self.first(x))).relu())


def reasons(model, inputs=X):
    return {group.name: group.frozen for group in find_channels(model, inputs).groups}


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x.view(-1, 16), "view in the model's forward relies on their number"),
        (lambda _, x: x / x.shape[-1] ** 0.5, "div in the model's forward relies on their number"),
        (lambda _, x: x / torch.tensor(x.shape[-1]), "relies on their number"),
        (
            lambda _, x: F.group_norm(x.flatten(0, 1), 4),
            "group_norm in the model's forward relies on their number",
        ),
        (lambda _, x: x.softmax(-1), "softmax in the model's forward mixes them"),
        (
            lambda _, x: torch.fft.fft(x).real,
            "fft_fft in the model's forward, which slimming can't",
        ),
        (lambda _, x: F.avg_pool1d(x, 3, 1, 1), "avg_pool1d in the model's forward mixes them"),
        (lambda _, x: F.pad(x, (1, -1)), "pad in the model's forward mixes them"),
        (lambda net, x: x * net.table, "pairs them with channels that are fixed"),
        (lambda net, x: x * net.first.weight.sum(), "sum in the model's forward mixes them"),
    ],
)
def test_only_the_group_at_fault_stays_whole(function, reason):
    found = reasons(Between(function))
    assert reason in found["first"]
    assert found["second"] is None
    assert found["head"] == "they are the model's outputs"


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x if x.sum() > 0 else -x,
        lambda _, x: x * max(x.flatten().tolist()),
        lambda _, x: x[x[..., 0] > 0],
    ],
)
def test_a_path_that_depends_on_computed_values_is_not_traced(function):
    channels = find_channels(Between(function), X)
    assert channels.untraced == "what its forward does depends on the values that it computes"
    assert not channels.groups


def test_a_layer_that_runs_only_in_training_keeps_its_inputs():
    model = Between(lambda net, x: x + net.extra(x).mean() if net.training else x)
    model.extra = nn.Linear(16, 2)
    assert reasons(model)["first"] == '"extra" did not run in the trace, and may read them'


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_layers_that_share_a_tensor_stay_whole(name):
    model = Between(lambda net, x: net.twin(x))
    model.twin = nn.Linear(16, 16)
    setattr(model.twin, name, getattr(model.second, name))
    assert not find_channels(model, X).free


def test_a_layer_that_reads_a_concatenation_only_in_training_keeps_its_inputs():
    def join(net, x):
        both = torch.cat([x, net.side(x)], dim=-1)
        return net.merge(both) + (net.extra(both).mean() if net.training else 0)

    model = Between(join)
    model.side = nn.Linear(16, 8)
    model.merge = nn.Linear(24, 16)
    model.extra = nn.Linear(24, 2)
    assert [group.name for group in find_channels(model, X).free] == ["merge", "second"]


def test_a_batch_that_the_model_cannot_take_is_an_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        find_channels(Between(lambda _, x: x), torch.randn(2, 7))


def test_features_that_are_returned_in_an_object_stay_whole():
    class Features(Between):
        def forward(self, x):
            hidden = self.first(x)
            return SimpleNamespace(hidden=hidden, answer=self.head(self.second(hidden)))

    assert reasons(Features(None))["first"] == "they are the model's outputs"


def test_a_layer_with_its_own_forward_is_not_taken_for_a_plain_one():
    class Normalized(nn.Linear):
        def forward(self, x):
            return F.linear(x, F.normalize(self.weight))

    model = Between(lambda _, x: x)
    model.second = Normalized(16, 16)
    assert not find_channels(model, X).free


def test_torchs_transformer_loses_feed_forward_channels_only():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = randomized(nn.Sequential(nn.Linear(6, 8), layer, nn.Linear(8, 3)))
    channels = find_channels(model, X)
    assert [group.name for group in channels.free] == ["1.linear1"]
    assert_sliced_equals_masked(model, channels, X)


class Attention(nn.Module):
    def __init__(self, count_name, mix):
        super().__init__()
        self.count_name = count_name
        setattr(self, count_name, 4)
        self.mix = mix
        self.qkv = nn.Linear(6, 3 * 4 * 2)
        self.out = nn.Linear(4 * 2, 6)

    def forward(self, x):
        parts = self.qkv(x).reshape(*x.shape[:2], 3, getattr(self, self.count_name), -1)
        return self.out(self.mix(*parts.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2))


def by_einsum(q, k, v):
    return torch.einsum("bhst,bhtd->bhsd", torch.einsum("bhsd,bhtd->bhst", q, k).softmax(-1), v)


def by_bmm(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1)
    return torch.bmm(scores, v.flatten(0, 1)).view(q.shape)


@pytest.mark.parametrize("mix", [F.scaled_dot_product_attention, by_einsum, by_bmm])
def test_heads_go_if_the_attribute_that_counts_them_is_known(mix):
    model = Attention("num_heads", mix)
    channels = find_channels(model, X)
    assert [(group.width, group.unit) for group in channels.free] == [(4, "heads")]
    assert_sliced_equals_masked(model, channels, X)
    assert "relies on their number" in reasons(Attention("eyes", mix))["qkv"]


def test_heads_stay_whole_if_one_attribute_counts_those_of_two_attentions():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = 4
            self.qkv1 = nn.Linear(6, 72)
            self.out1 = nn.Linear(24, 6)
            self.between = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6))
            self.qkv2 = nn.Linear(6, 72)
            self.out2 = nn.Linear(24, 6)

        def attend(self, x):
            parts = x.reshape(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

        def forward(self, x):
            x = x + self.out1(self.attend(self.qkv1(x)))
            x = x + self.between(x)
            return x + self.out2(self.attend(self.qkv2(x)))

    assert [group.name for group in find_channels(Twice(), X).free] == ["between.0"]
