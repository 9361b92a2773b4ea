import numpy as np
import pytest

from runner.compression.format.file import read_metadata
from tests import command


@pytest.mark.parametrize(("override", "pairs"), [("model.target_scale=[]", 0), ("seed=1", 400)])
def test_a_long_target_scale_is_stored_only_for_a_model_that_takes_it(tmp_path, override, pairs):
    x = np.random.RandomState(0).rand(20, 4)
    y = np.tile(x, 100).reshape(20, 1, 20, 20)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    run = command.run(tmp_path, *command.QUICK, "data=npz", "data.path=d.npz", override).directory
    stored = read_metadata(run / "model.safetensors")["data"]
    assert len(stored.get("target_scale") or ()) == pairs
    command.run(tmp_path, f"run={run}", "task=eval")
