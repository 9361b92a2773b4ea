"""A changed input never gets an old answer, and an unchanged one keeps its work."""

import json
import shutil
import signal
import sys

import pytest

import runner
from tests.runs.project import FLIPPED, SAME, Project, is_repeat, stages

METHOD = """
import attrs, torch, runner

@attrs.frozen
class Signs(runner.Codec):
    bits = 1
    def fit(self, matrix, state, evidence):
        return matrix
    def encode(self, matrix, state):
        codes, table = (matrix > 0).to(torch.uint8), torch.tensor([[-SIZE, SIZE]])
        return runner.PackedWeight(shape=matrix.shape, bits=1, codes=codes, table=table)

SIZE = {size}
"""


def scores(ended):
    return ended.result["baseline"]["score"], ended.result["optimized"]["score"]


def install(project, name, version, entry_points=""):
    """Lay out a distribution's metadata in the working directory, as pip does."""
    for old in project.folder.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    folder = f"{name}-{version}.dist-info"
    project.write(
        f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    )
    project.write(f"{folder}/top_level.txt", f"{name}\n")
    project.write(f"{folder}/entry_points.txt", entry_points)


def test_new_data_is_trained_on_and_the_old_work_comes_back_with_the_old_data(mine):
    first = mine.run()
    packed = first.packed
    mine.write("shards/0.txt", FLIPPED)
    assert "made from other inputs: shards/0.txt changed" in mine.run("task=eval").output
    second = mine.run()
    assert "shards/0.txt changed" in second.output
    assert (stages(second), scores(second)) == (("ran", "ran"), (1, 1))
    assert (second.directory / "archive/1/model.safetensors").read_bytes() == packed
    assert is_repeat(mine.run())

    mine.write("shards/0.txt", SAME)
    third = mine.run()
    assert (stages(third), third.packed) == (("reused", "reused"), packed)
    assert mine.directories() == [first.directory]


def test_another_run_shares_the_float_model_only_while_the_data_is_the_same(mine):
    mine.run()
    assert stages(mine.run("name=same")) == ("reused", "ran")
    mine.write("shards/0.txt", FLIPPED)
    other = mine.run("name=other")
    assert "Not taking the float model" in other.output
    assert (stages(other), scores(other)) == (("ran", "ran"), (1, 1))


def test_the_float_score_is_shared_only_while_the_data_is_the_same(mine):
    weights = mine.run().directory / "checkpoints/model.003.ckpt"
    untrained = (f"weights={weights}", "trainer.max_epochs=0")
    assert scores(mine.run(*untrained)) == (1, 1)
    mine.write("shards/0.txt", FLIPPED)
    assert scores(mine.run(*untrained, "name=other")) == (0, 0)


@pytest.mark.parametrize("how", ["glob", "pathlib", "listdir"])
def test_a_new_file_in_a_listed_folder_counts_and_others_do_not(mine, how):
    mine.run(f"data.how={how}")
    mine.write("notes.txt", "unrelated")
    mine.write("shards/.DS_Store", "litter")
    mine.write("shards/0.txt", SAME)
    assert is_repeat(mine.run(f"data.how={how}"))
    mine.write("shards/1.txt", SAME)
    ended = mine.run(f"data.how={how}")
    assert "matches other files" in ended.output
    assert stages(ended) == ("ran", "ran")


def test_batches_show_a_change_that_no_watch_sees(mine):
    mine.run("data.how=unseen")
    mine.write("shards/0.txt", FLIPPED)
    ended = mine.run("data.how=unseen", "optimization=none")
    assert "the first train batch changed" in ended.output
    assert (stages(ended), scores(ended)) == (("ran", "ran"), (1, 1))


def test_batches_that_are_never_the_same_do_not_prevent_resuming(mine):
    mine.run("data.how=noisy", code=-signal.SIGKILL, KILL="1")
    assert stages(mine.run("data.how=noisy")) == ("resumed", "ran")


def write_samples(project):
    for index in range(96):
        project.write(f"samples/{index}.txt", str(index % 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_killed_run_is_checked_against_what_its_loader_read(mine, workers):
    write_samples(mine)
    lazy = ("data.how=lazy", f"data.workers={workers}")
    mine.run(*lazy, code=-signal.SIGKILL, KILL="1")
    mine.write("samples/95.txt", "0")
    ended = mine.run(*lazy, code=-signal.SIGKILL, KILL="1")
    assert "samples/95.txt changed" in ended.output
    assert "at epoch 1, batch 0" in ended.output
    assert stages(mine.run(*lazy)) == ("resumed", "ran")


@pytest.mark.optional
def test_what_only_ddp_ranks_read_is_recorded(mine):
    write_samples(mine)
    ended = mine.run("data.how=lazy", "trainer=ddp", "optimization=none")
    files = json.loads((ended.directory / "inputs.json").read_text())["float_model"]["files"]
    assert {str(path) for path in mine.folder.glob("samples/*")} <= set(files)


@pytest.mark.parametrize("by_config", [False, True])
def test_an_edited_module_that_no_import_statement_names(mine, by_config):
    arguments = ["model.helper=helper"]
    if by_config:
        arguments = ["+objective.loss={_target_:hydra.utils.get_method,path:helpers.loss}"]
    source = "import torch\nact = lambda x: x * {0}\nloss = lambda y, t: {0} * torch.nn.functional.cross_entropy(y, t)"  # noqa: E501
    mine.write("helpers.py", source.format(1))
    first = mine.run(*arguments).packed
    mine.write("helpers.py", source.format(0))
    ended = mine.run(*arguments)
    assert "helpers.py changed" in ended.output
    assert stages(ended) == ("ran", "ran")
    assert ended.packed != first


@pytest.mark.parametrize("as_plugin", [False, True])
def test_an_edited_method_compresses_again_without_training(mine, as_plugin):
    arguments = ["optimization=signs"]
    mine.write("conf_/optimization/signs.yaml", "global_config: {signs: {}}")
    source = METHOD
    if as_plugin:
        source += "runner.register_method('signs')(Signs)\n"
        arguments.append("plugins=[signs]")
    else:
        install(mine, "signs", "1.0", "[runner.methods]\nsigns = signs:Signs\n")
    mine.write("signs.py", source.format(size=0.5))
    first = mine.run(*arguments).packed
    assert is_repeat(mine.run(*arguments))
    mine.write("signs.py", source.format(size=0.25))
    ended = mine.run(*arguments)
    assert stages(ended) == ("reused", "ran")
    assert ended.packed != first


def test_only_an_upgrade_of_what_the_users_code_imports_counts(mine):
    mine.write("layers.py", "")
    install(mine, "layers", "1.0")
    mine.write("mine.py", "import layers\n" + (mine.folder / "mine.py").read_text())
    record = json.loads((mine.run().directory / "inputs.json").read_text())
    assert set(record["float_model"]["libraries"]) == {"layers", "lightning", "numpy", "torch"}
    assert "shrink-runner" in record["made_with"]

    install(mine, "torchmetrics", "99.0")
    install(mine, "shrink_runner", "99.0")
    assert is_repeat(mine.run())
    for folder in mine.folder.glob("*-99.0.dist-info"):
        shutil.rmtree(folder)
    install(mine, "layers", "2.0")
    ended = mine.run()
    assert "layers went from 1.0 to 2.0" in ended.output
    assert stages(ended) == ("ran", "ran")


def test_the_searchs_measurements_are_not_shared_across_a_change(mine):
    weights = mine.run().directory / "checkpoints/model.003.ckpt"
    search = (f"weights={weights}", "trainer.max_epochs=0", "optimization=auto")
    mine.run(*search)
    assert "Reusing the sensitivities" in mine.run(*search, "name=same").output
    assert "Reusing" not in mine.run(*search, "name=same", "fresh=true").output
    mine.write("shards/0.txt", FLIPPED)
    ended = mine.run(*search, "name=other")
    assert "Reusing" not in ended.output
    found = json.loads((ended.directory / "optimization/search.json").read_text())
    assert found["baseline"]["val_score"] == 0


def test_a_download_into_a_named_folder_keeps_the_directory_and_then_counts(mine):
    download = ("data.how=download", "data.root=data")
    first = mine.run(*download)
    assert is_repeat(mine.run(*download))
    assert mine.directories() == [first.directory]
    assert stages(mine.run(*download, "name=other")) == ("reused", "ran")
    mine.write("data/rows.txt", FLIPPED)
    ended = mine.run(*download)
    assert "what data.root names changed" in ended.output
    assert stages(ended) == ("ran", "ran")


@pytest.mark.parametrize("arguments", [("data.root=shards",), ("data.how=pathlib",)])
def test_what_the_training_writes_beside_its_data_is_no_change(mine, arguments):
    first = mine.run(*arguments, CACHE="shards/cache.txt")
    assert is_repeat(mine.run(*arguments))
    assert mine.directories() == [first.directory]


def test_a_file_that_changes_during_the_run_is_named_and_not_trusted(mine):
    mine.write("new.txt", FLIPPED)
    assert "While this run was working, shards/0.txt changed" in mine.run(EDIT="new.txt").output
    assert stages(mine.run()) == ("ran", "ran")


def test_a_job_resumes_from_another_temporary_copy_of_its_data(mine, tmp_path_factory):
    node = tmp_path_factory.mktemp("node")
    shutil.copytree(mine.folder / "shards", node / "1")
    killed = {"code": -signal.SIGKILL, "KILL": "1"}
    mine.run("data.how=copy", COPY=f"{node}/1", **killed)
    (node / "1").rename(node / "2")
    assert stages(mine.run("data.how=copy", COPY=f"{node}/2")) == ("resumed", "ran")


def test_a_removed_download_is_fetched_and_compared(mine):
    download = ("data.how=download", "data.root=data")
    mine.run(*download)
    shutil.rmtree(mine.folder / "data")
    assert stages(mine.run(*download)) == ("reused", "reused")
    shutil.rmtree(mine.folder / "data")
    mine.write("shards/0.txt", FLIPPED)
    assert stages(mine.run(*download)) == ("ran", "ran")
    assert len(mine.directories()) == 1


def test_a_copy_of_the_project_is_checked_against_its_own_files(mine, tmp_path_factory):
    mine.run()
    copy = Project(tmp_path_factory.mktemp("copy"))
    shutil.copytree(mine.folder, copy.folder, dirs_exist_ok=True)
    assert is_repeat(copy.run())
    copy.write("shards/0.txt", FLIPPED)
    assert stages(copy.run()) == ("ran", "ran")


def test_a_released_float_model_is_not_taken_back_after_a_change(mine):
    (mine.run().directory / "inputs.json").unlink()
    assert stages(mine.run("name=new")) == ("reused", "ran")
    mine.write("shards/0.txt", FLIPPED)
    ended = mine.run("name=new")
    assert (stages(ended), scores(ended)) == (("ran", "ran"), (1, 1))


def test_code_that_extends_the_search_path_keeps_its_directory(mine, monkeypatch):
    mine.write("src/far_layers.py", "from torch.nn import Linear\nmake = lambda: Linear(2, 2)\n")
    mine.write("near.py", "import sys\nsys.path.insert(0, 'src')\nfrom far_layers import make\n")
    mine.write("conf_/model/near.yaml", "_target_: near.make")
    first = mine.run("model=near")
    assert is_repeat(mine.run("model=near"))

    monkeypatch.chdir(mine.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for _ in range(2):
        job = runner.Runner(runner.compose(["experiment=mine", "model=near"], "conf_"))
        job.train()
        assert (mine.folder / job.directory, job.trainer_builds) == (first.directory, 0)

    mine.write("src/far_layers.py", "from torch.nn import Linear\nmake = lambda: Linear(2, 3)\n")
    assert stages(mine.run("model=near")) == ("ran", "ran")
