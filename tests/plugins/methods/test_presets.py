from pathlib import Path

import pytest
import runner_conf
import torch

import runner
from runner.compression.format.file import describe, float_bytes
from runner_plugins.models.binary_cnn import binary_cnn
from runner_plugins.models.cnn import CNN
from tests.compression.zoo import normal

PRESETS = Path(runner_conf.__file__).parent / "optimization"
# Untrained weights are uniform, which is the worst case for entropy coding.
SMALLER_BY = {
    "int8": 3.6,
    "int8_tuned": 3.4,
    "int4": 6,
    "int4_round": 6,
    "int4_qat": 7,
    "palette4": 7,
    "palette2_dkm": 12,
    "prune": 2,
    "sparse_2_4": 2,
    "prune_palette": 13,
    "binary": 20,
}


@pytest.mark.parametrize("name", SMALLER_BY)
def test_a_preset_shrinks_the_whole_file(name, tmp_path):
    torch.manual_seed(0)
    model = (binary_cnn if name == "binary" else CNN)((1, 28, 28), 10)
    config = runner.OptimizationConfig.from_yaml(PRESETS / f"{name}.yaml")
    runner.compress(model, config, [normal(4, 1, 28, 28)])
    runner.save(model, path := tmp_path / "m.safetensors")
    assert float_bytes(model) / path.stat().st_size >= SMALLER_BY[name]
    left = [row.name for row in describe(path) if row.skipped and "Norm" not in row.type]
    assert left == (["conv1", "head"] if name == "binary" else [])
