"""The config that commit 6d78b0e shipped is still there, and means the same."""

from importlib.resources import files

import pytest
import yaml
from hydra.utils import get_object
from omegaconf import OmegaConf

import runner

OPTIONS = {
    "callbacks": "early_stopping logging lr_monitor progress",
    "data": "csv digits fashion_mnist from_model image_folder npz text",
    "experiment": "binary deep_compression distilbert distilgpt2 growing resnet50",
    "exporter": "none onnx",
    "hydra/help": "default",
    "hydra/hydra_logging": "default",
    "hydra/job_logging": "default",
    "hydra/output": "default",
    "hydra/sweeper": "optuna",
    "hydra/sweeper/sampler": "nsgaii random tpe",
    "logger": "csv none tensorboard",
    "model": """
        binary_cnn cnn hf_causal_lm hf_image_classifier hf_text_classifier mlp resnet18
    """,
    "optimization": """
        auto binary int4 int4_qat int4_round int8 llm_int4 none palette2_dkm palette4 prune
        prune_palette sparse_2_4
    """,
    "optimizer": "adamw sgd",
    "scheduler": "cosine none one_cycle plateau",
    "trainer": "cpu ddp debug default gpu",
}
# Stored configs name these paths, and most of them are part of a run's fingerprint.
TARGETS = {
    "callbacks/early_stopping": "lightning.pytorch.callbacks.EarlyStopping",
    "callbacks/logging": "runner_plugins.callbacks.logging.LoggingCallback",
    "callbacks/lr_monitor": "lightning.pytorch.callbacks.LearningRateMonitor",
    "callbacks/progress": "runner_plugins.callbacks.progress.TerminalBar",
    "data/csv": "runner_plugins.data.csv.Csv",
    "data/digits": "runner_plugins.data.digits.Digits",
    "data/fashion_mnist": "runner_plugins.data.fashion_mnist.FashionMNIST",
    "data/image_folder": "runner_plugins.data.image_folder.ImageFolder",
    "data/npz": "runner_plugins.data.npz.Npz",
    "data/text": "runner_plugins.data.text.Text",
    "exporter/onnx": "runner_plugins.exporters.onnx.OnnxExporter",
    "hydra/sweeper/optuna": "hydra_plugins.shrink_runner.study.Study",
    "hydra/sweeper/sampler/nsgaii": "optuna.samplers.NSGAIISampler",
    "hydra/sweeper/sampler/random": "optuna.samplers.RandomSampler",
    "hydra/sweeper/sampler/tpe": "optuna.samplers.TPESampler",
    "logger/csv": "runner.training.metrics_file.CsvLogger",
    "logger/tensorboard": "lightning.pytorch.loggers.TensorBoardLogger",
    "model/binary_cnn": "runner_plugins.models.binary_cnn.binary_cnn",
    "model/cnn": "runner_plugins.models.cnn.CNN",
    "model/hf_causal_lm": "runner_plugins.models.hugging_face.causal_lm",
    "model/hf_image_classifier": "runner_plugins.models.hugging_face.image_classifier",
    "model/hf_text_classifier": "runner_plugins.models.hugging_face.text_classifier",
    "model/mlp": "runner_plugins.models.mlp.MLP",
    "model/resnet18": "runner_plugins.models.resnet.ResNet18",
    "optimizer/adamw": "torch.optim.AdamW",
    "optimizer/sgd": "torch.optim.SGD",
    "scheduler/cosine": "torch.optim.lr_scheduler.CosineAnnealingLR",
    "scheduler/one_cycle": "torch.optim.lr_scheduler.OneCycleLR",
    "scheduler/plateau": "torch.optim.lr_scheduler.ReduceLROnPlateau",
    "hydra/hydra_logging/default": "runner.console.ConsoleHandler",
    "hydra/job_logging/default": "runner.console.ConsoleHandler",
}
DEFAULT_OPTIONS = (
    *("model=cnn", "data=digits", "trainer=default", "optimizer=adamw", "scheduler=one_cycle"),
    *("logger=csv", "callbacks=[logging,progress]", "optimization=int8", "exporter=onnx"),
)
DEFAULTS = """
task: train
name: run
seed: 0
output_root: outputs
run: null
weights: null
plugins: []
compile: false
pretrain: []
observers: [logging, progress, lr_monitor]
objective:
  loss: null
  metrics: {}
  score: null
  mode: null
  target: null
  outputs: logits
resume:
  load: null
  load_epoch: 0
  start_epoch: auto
  start_batch: null
checkpoint:
  every_n_steps: null
  every_seconds: 15
  keep_last: 2
  keep_best: 2
  keep_epochs: []
calibration:
  batches: 16
runtime:
  mode: inference_auto
benchmark:
  batch_size: 1
  threads: 1
  tolerance: 0.01
predict:
  input: null
  output: null
"""
CONF = files("runner_conf")


@pytest.mark.parametrize("group", OPTIONS)
def test_a_group_keeps_its_options(group):
    present = {path.name.removesuffix(".yaml") for path in (CONF / group).iterdir()}
    assert set(OPTIONS[group].split()) <= present


@pytest.mark.parametrize(("option", "target"), TARGETS.items(), ids=list(TARGETS))
def test_an_option_keeps_its_target_and_that_imports(option, target):
    assert target in leaves(yaml.safe_load((CONF / f"{option}.yaml").read_text())).values()
    assert callable(get_object(target))


def test_the_default_options_stay():
    assert runner.compose() == runner.compose(DEFAULT_OPTIONS)


def test_keys_keep_their_defaults():
    released = leaves(yaml.safe_load(DEFAULTS))
    current = leaves(OmegaConf.to_container(runner.compose()))
    assert {key: current[key] for key in released} == released


def leaves(node, path=()):
    if not (node and isinstance(node, dict)):
        return {path: node}
    found = {}
    for key, value in node.items():
        found |= leaves(value, (*path, key))
    return found
