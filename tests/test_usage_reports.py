"""Libraries that report usage are told not to, before they are imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SWITCHES = (
    "ORT_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_TELEMETRY",
    "MLFLOW_DISABLE_TELEMETRY",
    "WANDB_ERROR_REPORTING",
)
# Prints the switches at the moment onnxruntime would be imported, and ends there.
WATCHER = f"""
import os, sys

class Watcher:
    def find_spec(self, name, path, target=None):
        if name == "onnxruntime":
            print(*map(os.environ.get, {SWITCHES}), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watcher())
"""


def switches_at_import(module, **given):
    environment = {key: value for key, value in os.environ.items() if key not in SWITCHES}
    command = [sys.executable, "-c", f"{WATCHER}\nimport {module}\nimport onnxruntime"]
    root = Path(__file__).parents[1]
    return subprocess.check_output(command, env=environment | given, cwd=root, text=True).split()


@pytest.mark.parametrize(
    "module", ["runner", "runner_plugins.exporters.onnx", "tests.benchmarks.kernel_layers"]
)
def test_reports_are_off_before_onnxruntime_is_imported(module):
    assert switches_at_import(module) == ["1", "1", "true", "false"]


def test_a_value_of_the_users_stays():
    assert switches_at_import("runner", ORT_DISABLE_TELEMETRY="0") == ["0", "1", "true", "false"]
