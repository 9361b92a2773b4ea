"""Makes the samples that the tests in this folder open. Run it on commit 6d78b0e only.

The samples show what that release stored, so they are never made anew, and a folder that exists is
refused. With the Python of an environment in which that commit is installed, from an empty folder:

    python PATH/tests/release/make_samples.py pickles-1 auto-1 study-1 finetuning-1 weights-1
"""

import copy
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import commands
import lightning
import optuna
import torch
import yaml
from networks import NETWORKS
from safetensors.torch import save_file
from torch.utils.data import DataLoader

import runner
from runner_plugins.models.mlp import MLP
from runner_plugins.models.resnet import ResNet18

RELEASE = "6d78b0e"
SAMPLES = Path(__file__).resolve().parents[1] / "samples"
CHECKOUT = Path(runner.__file__).parents[1]

INT8 = {"quantize": {"bits": 8, "activation_bits": 8}}
RULES = {
    "mixed": {
        "0": INT8,
        "3": {"quantize": {"bits": 8, "activation_bits": 8, "dynamic": True}},
        "4": {"quantize": {"bits": 4, "group_size": 8, "symmetric": False}},
        "5": {"palettize": {"bits": 5}},
        "6": {"prune": {"sparsity": 0.75}},
        "7": {"prune": {"sparsity": 0.5}, "palettize": {"bits": 2}},
    },
    "binary": {
        "2": {"binarize": {"pad_value": 1}},
        "6": {"binarize": {"inputs": "heaviside", "channel_scale": True}},
    },
    "language": {"*": {"quantize": {"bits": 4}}},
    "mlp": {"*": INT8},
    "cnn": {"*": INT8},
    "binary_cnn": {"conv2": {"binarize": {}}, "fc": {"binarize": {}}},
}
FORMS = {
    "mixed": ("default", "loaded", "raw", "cpu", "inference_auto"),
    "binary": ("default", "cpu", "inference_auto"),
    "language": ("default", "cpu", "gpu", "inference_auto"),
    "mlp": ("loaded",),
    "cnn": ("loaded",),
    "binary_cnn": ("loaded",),
}
STOPPER = """
import os, signal, lightning

class Stop(lightning.Callback):
    batches = 0

    def on_train_batch_end(self, *_):
        Stop.batches += 1
        if Stop.batches == 2 * 41 + 41 + 9:  # the training, then 9 into fine-tuning's second epoch
            os.kill(os.getpid(), signal.SIGTERM)
"""


def make_pickles(folder):
    for name, forms in FORMS.items():
        torch.manual_seed(0)
        x = torch.randint(12, (2, 5)) if name == "language" else torch.randn(3, 1, 4, 4)
        model = NETWORKS[name]()
        model(x)  # gives batch norms statistics
        runner.compress(model.eval(), {"module_name_configs": RULES[name]}, [x])
        reports = {}
        with torch.no_grad():
            expected = {"inputs": x, "outputs": model(x), "weights": model.state_dict()}
            for form in forms:
                stored = in_form(model, name, form)
                torch.testing.assert_close(stored(x), expected["outputs"])
                torch.save(stored, folder / f"{name}.{form}.pt")
                choices = runner.kernel_report(stored).items()
                reports[form] = {module: choice.kernel for module, choice in choices}
        torch.save(expected | {"kernels": reports}, folder / f"{name}.expected.pt")
    make_finetuning_pickle(folder)
    make_other_pickles(folder)


def in_form(model, name, form):
    if form == "loaded":
        runner.save(model, "model.safetensors")
        return runner.load("model.safetensors", NETWORKS[name]()).eval()
    # The kernels of gpu mode are plain torch, so the CPU can stand in for the device.
    with mock.patch("runner.compression.convert._gpu", return_value=torch.device("cpu")):
        return runner.convert(copy.deepcopy(model), form)


class Finetuned(lightning.LightningModule):
    """Pickles its network after half of the steps."""

    def __init__(self, path):
        super().__init__()
        self.network, self.path = NETWORKS["mixed"](), path

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, index):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)

    def on_train_batch_end(self, outputs, batch, index):
        if index == 4:
            torch.save(self.network, self.path)


def make_finetuning_pickle(folder):
    torch.manual_seed(0)
    learned = {"bits": 4, "learn_scale": True, "activation_bits": 8}
    rules = RULES["mixed"] | {
        "0": {"quantize": learned | {"milestones": {"freeze_ranges": 0.8}}},
        "4": {"binarize": {"weights": "progressive_sign", "inputs": "approx_sign"}},
        "5": {"palettize": {"bits": 2, "algorithm": "dkm"}},
        "6": {"prune": {"sparsity": 0.75, "schedule": "polynomial"}},
    }
    named = {f"network.{name}": rule for name, rule in rules.items()}
    config = {"module_name_configs": named, "finetune": {"epochs": 1}}
    path = folder / "finetuning.pt"
    callbacks = [runner.OptimizationCallback(config)]
    trainer = lightning.Trainer(max_epochs=1, callbacks=callbacks, barebones=True)
    trainer.fit(Finetuned(path), DataLoader(torch.randn(32, 1, 4, 4), 4))

    model, x = torch.load(path, weights_only=False), 3 * torch.randn(3, 1, 4, 4)
    model.zero_grad()
    expected = {"inputs": x, "outputs": model.eval()(x).detach()}
    outputs = model.train()(x)
    outputs.sum().backward()
    expected["training outputs"] = outputs.detach()
    expected["gradients"] = {name: p.grad for name, p in model.named_parameters()}
    expected["state"] = model.state_dict()
    torch.save(expected, folder / "finetuning.expected.pt")


def make_other_pickles(folder):
    config = runner.OptimizationConfig.from_dict({"global_config": INT8, "finetune": {"epochs": 2}})
    config.set_module_type(torch.nn.Linear, RULES["mixed"]["7"])
    config.set_module_name("3", {"binarize": {}}).set_module_name("4", None)
    model = runner.compress(NETWORKS["mlp"](), {"global_config": {"quantize": {}}})
    objects = {
        "config": config,
        "callback": runner.OptimizationCallback(config),
        "trainer arguments": runner.TrainerArgumentsCache(max_epochs=3),
        "modes": runner.RuntimeMode.CPU | runner.RuntimeMode.GPU,
        "error": runner.UserError("wrong"),
        "report": runner.kernel_report(runner.convert(model, "cpu")),
    }
    torch.save(objects, folder / "objects.pt")
    resnet, x = ResNet18((1, 8, 8), 3, width=1).eval(), torch.randn(3, 1, 8, 8)
    torch.save(
        {"model": resnet, "inputs": x, "outputs": resnet(x).detach()}, folder / "resnet18.pt"
    )


def command(*arguments, code=0):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": "."}
    ended = subprocess.run([sys.executable, "-m", "runner", *arguments], env=environment)
    assert ended.returncode == code


def keep_outputs(folder):
    """All but logs and locks, which name the machine and which nothing reads."""
    ignore = shutil.ignore_patterns("*.log", "*.lock", ".hydra")
    shutil.copytree("outputs", folder, ignore=ignore, dirs_exist_ok=True)


def make_auto(folder):
    command(*commands.AUTO, commands.FIRST_BUDGET)
    keep_outputs(folder)
    [first] = Path("outputs").glob("auto-*")
    command(*commands.AUTO, commands.OTHER_BUDGET)
    [other] = set(Path("outputs").glob("auto-*")) - {first}
    recipe = yaml.safe_load((other / "optimization/recipe.yaml").read_text())
    assert recipe != yaml.safe_load((first / "optimization/recipe.yaml").read_text())
    write_json(SAMPLES / "auto-1.other-recipe.json", recipe)


def make_study(folder):
    """The database alone, so that a trial that ran again would leave a directory."""
    command(*commands.STUDY, "hydra.sweeper.n_trials=3")
    shutil.copy("outputs/optuna.db", folder)
    command(*commands.STUDY, "hydra.sweeper.n_trials=4")
    study = optuna.load_study(study_name=None, storage="sqlite:///outputs/optuna.db")
    trials = [
        {"params": trial.params, "values": trial.values, "directory": trial.user_attrs["directory"]}
        for trial in study.trials
    ]
    write_json(SAMPLES / "study-1.trials.json", trials)


def make_finetuning(folder):
    Path("stopper.py").write_text(STOPPER)
    stop = "+callbacks.stop._target_=stopper.Stop", "observers=[logging,progress,lr_monitor,stop]"
    command(*commands.FINETUNING, *stop, code=143)
    keep_outputs(folder)


def make_weights(folder):
    """What the interrupted runs end with if nothing interrupts them."""
    for name, words in {
        "interrupted": commands.INTERRUPTED,
        "finetuning": commands.FINETUNING,
    }.items():
        command(*words)
        [packed] = Path("outputs").glob(f"{name}-*/model.safetensors")
        model = runner.load(packed, MLP((1, 8, 8), 10, hidden=[8]))
        save_file(model.state_dict(), folder / f"{name}.safetensors")


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


MAKERS = {
    "pickles-1": make_pickles,
    "auto-1": make_auto,
    "study-1": make_study,
    "finetuning-1": make_finetuning,
    "weights-1": make_weights,
}

if __name__ == "__main__":
    commit = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True)
    if not commit.startswith(RELEASE):
        sys.exit(f"The installed runner is commit {commit[:7]}, not {RELEASE}.")
    torch.set_num_threads(1)
    for sample in sys.argv[1:]:
        (SAMPLES / sample).mkdir()
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            MAKERS[sample](SAMPLES / sample)
