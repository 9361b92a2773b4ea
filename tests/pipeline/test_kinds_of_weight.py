"""Whole runs of models whose weights are recurrent, computed, raw or 16 bits wide."""

import pytest
import torch

from tests.command import make_project, run
from tests.project.unusual import Typed

NO_EXPORT = ("exporter=none", "runtime.mode=default")


@pytest.fixture
def runner(tmp_path):
    make_project(tmp_path)

    def run_model(name, *overrides):
        model = ("--config-dir", "my_conf", "model=toy", f"model._target_=unusual.{name}")
        return run(tmp_path, *model, "trainer.max_epochs=1", *overrides)

    return run_model


def shrinkage(result):
    return result["baseline"]["bytes"] / result["optimized"]["bytes"]


@pytest.mark.parametrize("name", ["Recurrent", "Raw", "Normed"])
def test_int8_makes_the_file_three_times_smaller(name, runner):
    result = runner(name, *NO_EXPORT).result
    assert shrinkage(result) > 3
    assert result["optimized"]["score"] > result["baseline"]["score"] - 0.02


def test_the_plan_and_the_rules_reach_raw_weights(runner):
    output = runner("Experts", "task=plan", "optimization=palette4").output
    (row,) = [line for line in output.splitlines() if "Experts" in line]
    assert "palettize" in row


@pytest.mark.parametrize(
    "overrides",
    [
        ("optimization=int4_qat", "optimization.finetune.epochs=1", "trainer.precision=bf16-true"),
        ("optimization=auto", *NO_EXPORT),
    ],
    ids=["fine-tuning", "auto"],
)
def test_each_kind_is_compressed_by(overrides, runner):
    result = runner("Mixed", *overrides).result
    rows = {row["name"]: row for row in result["modules"]}
    assert all(rows[name]["bits"] <= 8 for name in ("", "first", "rnn"))
    if "exporter=none" not in overrides:
        assert result["export"]["score"] == pytest.approx(result["optimized"]["score"], abs=0.03)


@pytest.mark.parametrize(
    "overrides",
    [
        ("+model.dtype=bfloat16", "weights=w.pt", "trainer.max_epochs=0"),
        ("trainer.precision=bf16-true",),
    ],
    ids=["weights", "training"],
)
def test_a_bfloat16_model_is_exported_and_sized_as_such(overrides, runner, tmp_path):
    torch.save(Typed("bfloat16").state_dict(), tmp_path / "w.pt")
    result = runner("Typed", *overrides).result
    assert result["export"]["score"] == pytest.approx(result["baseline"]["score"], abs=0.03)
    assert 1.5 < shrinkage(result) < 2.2


def test_the_steps_of_a_bfloat16_lightning_module_take_float32_data(runner):
    assert runner("TypedSteps", *NO_EXPORT).result["optimized"]["score"] > 0.5


def test_the_fused_experts_of_mixtral_are_compressed(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=256, **sizes, **heads)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "t.txt").write_text(" ".join(map(str, range(700))))
    model = ("model=hf_causal_lm", "model.name=tiny", "trainer.max_epochs=0")
    data = ("data=text", "data.path=t.txt", "data.pretrained=null", "data.length=16")
    result = run(tmp_path, *model, *data, "optimization=llm_int4", *NO_EXPORT).result
    assert shrinkage(result) > 4
    assert result["optimized"]["score"] == pytest.approx(result["baseline"]["score"], rel=0.02)
