import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import runner
from runner.config.settings import check, resolved
from runner.config.targets import locate
from runner.errors import UserError
from runner.hydra_app import rule_overrides as module_rules
from runner.runs.locating import directory_for

CONF = Path(__file__).parents[2] / "conf"
OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]
RULES = "optimization.module_name_configs"


@pytest.fixture(autouse=True)
def elsewhere(project, monkeypatch):
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", list(sys.path))


def directory(*overrides):
    return directory_for(check(resolved(runner.compose(overrides, "my_conf"))))


def rules(*overrides):
    return OmegaConf.to_container(runner.compose(overrides, "my_conf").optimization)[
        "module_name_configs"
    ]


def nodes(value):
    if isinstance(value, dict):
        yield from [value] if value.get("_target_") else []
        for item in value.values():
            yield from nodes(item)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_its_targets_exist(option):
    if option.startswith("callbacks="):
        option = option.replace("=", "=[") + "]"
    required = ["++data.path=toy.py"] * (option != "data=from_model")
    required += ["++model.name=x"] * ("model=hf_" in option)
    config = resolved(runner.compose([option, *required]))
    assert all(callable(locate(node, "")) for node in nodes(config))
    if "max_drop" not in config["optimization"]:
        runner.OptimizationConfig.from_dict(config["optimization"])


def test_a_callback_list_replaces_the_default_and_may_be_empty():
    assert list(runner.compose().callbacks) == ["logging", "progress"]
    assert list(runner.compose(["callbacks=[early_stopping]"]).callbacks) == ["early_stopping"]
    assert runner.compose(["callbacks=[]"]).callbacks == {}


def test_dotted_overrides_name_whole_modules():
    deep = f"+{RULES}.layer1.0.conv1.quantize.bits=8"
    expected = {"layer1": None, "layer1.0.conv1": {"quantize": {"bits": 8}}}
    assert rules(f"+{RULES}.layer1=null", deep) == rules(deep, f"+{RULES}.layer1=null") == expected
    glob = f"++{RULES}={{blocks.*.fc:{{quantize:{{bits:2}}}}}}"
    assert rules(glob) == {"blocks.*.fc": {"quantize": {"bits": 2}}}


def test_an_override_merges_into_a_files_rule(project):
    (project / "my_conf/optimization").mkdir()
    (project / "my_conf/optimization/mine.yaml").write_text(
        "module_name_configs:\n  0: {quantize: {bits: 4, symmetric: false}}\n  a.b: null\n"
    )
    merged = rules("optimization=mine", f"{RULES}.0.quantize.bits=3", f"~{RULES}.a.b")
    assert merged == {"0": {"quantize": {"bits": 3, "symmetric": False}}}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(st.sampled_from(["0", "12", "fc", "layer1"]), min_size=1, max_size=4), st.integers()
)
def test_any_dotted_name_comes_back_whole(parts, bits):
    name = ".".join(parts)
    made = module_rules.apply(None, f"{name}.quantize.bits", bits, ["quantize"])
    assert made == {name: {"quantize": {"bits": bits}}}
    assert module_rules.delete(made, name, ["quantize"]) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_users_file_may_be_yml_in_any_encoding_and_named_like_ours(project, encoding):
    text = "# @package _global_\r\nseed: 7\r\n"
    (project / "my_conf/experiment/growing.yml").write_bytes(text.encode(encoding))
    config = runner.compose(["experiment=growing"], "my_conf")
    assert (config.seed, config.pretrain) == (7, [])


@pytest.mark.parametrize(
    ("overrides", "messages"),
    [
        (["sed=1"], ['sed: unknown key. Did you mean "seed"']),
        (["model=cnnn"], ['no option "cnnn". Did you mean "cnn"']),
        (["model=null"], ["model: can't be null"]),
        (
            ["seed=1.5", "task=trian", "compile='false'"],
            ["seed: 1.5", '"train"', 'compile: "false"'],
        ),
        (["trainer.max_epochs=-5", "checkpoint.keep_last=0"], ["max_epochs: -5", "keep_last: 0"]),
        (["weights=gone.pt"], ['weights: "gone.pt" does not exist']),
        (["name=a=b(c)"], ["\"name='a=b(c)'\""]),
        (["plugins=[nowhere]"], ['plugins: "nowhere"']),
        (["pretrain=[{epochs:10}]"], ["Raise that limit"]),
        (["task=eval", "run=my_conf"], ["no run directory"]),
    ],
)
def test_errors_name_the_key_and_the_fix(overrides, messages):
    with pytest.raises(UserError) as error:
        runner.compose(overrides)
    assert [message for message in messages if message not in str(error.value)] == []


def test_only_what_can_change_the_result_changes_the_directory():
    neutral = ("task=eval", "logger=tensorboard", "callbacks=[]", "checkpoint.every_n_steps=3")
    assert directory(*neutral, "resume.start_epoch=2", "data.num_workers=2") == directory()
    changes = ["seed=1", "callbacks=[early_stopping]", f"+{RULES}.head=null", "runtime.mode=cpu"]
    changes += [
        "+model.extra=[]",
        "trainer.limit_train_batches=1",
        "trainer.limit_train_batches=1.0",
        "seed=0",
    ]
    assert len({directory(change) for change in changes}) == len(changes)


def test_the_directory_follows_the_content_of_files_and_code(project):
    (project / "pkg/deep").mkdir(parents=True)
    (project / "pkg/deep/net.py").write_text("raise SystemExit\nfrom .. import block\n")
    (project / "folder").mkdir()
    edited = [project / name for name in ("w.pt", "folder/a.txt", "pkg/block.py", "other.py")]
    for file in edited:
        file.write_text("import other\n")
    overrides = ("weights=w.pt", "data.path=folder", "model._target_=pkg.deep.net.Net")
    seen = [directory(*overrides)]
    for file in edited:
        file.write_text("import other \n")
        seen.append(directory(*overrides))
    assert len(set(seen)) == 5
    (project / "unrelated.py").touch()
    (project / "folder/.DS_Store").touch()
    assert directory(*overrides) == seen[-1]


@pytest.mark.parametrize("name", ["../../x", "<script>", "=1", "a" * 300, "..", "été"])
def test_any_name_stays_inside_the_output_root(name):
    path = directory(f"name='{name}'")
    assert path.parent == Path("outputs")
    assert path.name.isascii()
    assert len(path.name) < 80
