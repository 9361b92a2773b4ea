import os
import signal

import optuna
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra_plugins.shrink_runner._outcomes import show_best_trials, tell_outcome
from hydra_plugins.shrink_runner._space import distribution, trial_overrides
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from runner.runs.result import Invocation
from runner.sweeps.jobs import Job
from tests.command import QUICK, Running, run
from tests.report.made_up import make_file, write_run
from tests.sweeps.project import FAULTY, results

OPTUNA = ("-m", "hydra/sweeper=optuna")
BITS = "optimization.global_config.quantize.bits"


def study_in(folder):
    storage = f"sqlite:///{folder}/outputs/optuna.db"
    [name] = optuna.get_all_study_names(storage)
    return optuna.load_study(study_name=name, storage=storage)


def test_a_killed_study_goes_on_and_is_judged_on_validation(folder):
    (folder / "armed").touch()
    search = (*OPTUNA, *FAULTY, "callbacks.fault.kind=wait", f"{BITS}=range(2,9)")
    search += ("optimizer.lr=tag(log,interval(0.001,0.1))", "hydra.sweeper.n_trials=3")
    search += ("hydra.sweeper.objectives=[val_score,bytes]",)
    running = Running(folder, *search)
    running.wait_for((folder / "waiting").exists)
    os.kill(running.pid, signal.SIGKILL)
    running.wait()
    [interrupted] = study_in(folder).trials

    output = run(folder, *search).output
    study, found = study_in(folder), results(folder)
    assert study.trials[0].params == interrupted.params
    assert len(study.trials) == len(found) == 3
    for trial in study.trials:
        result = found[folder / "outputs" / trial.user_attrs["directory"]]
        assert trial.values == [result["optimized"]["val_score"], result["optimized"]["bytes"]]
        assert result["stages"]["train"] == ("ran" if trial.number else "resumed")
    best = yaml.safe_load((folder / "outputs/optimization_results.yaml").read_text())["best"]
    assert {entry["trial"] for entry in best} == {trial.number for trial in study.best_trials}

    assert output.partition("The best trial")[2].count(" (model.safetensors): ") == len(best)

    assert "0 trials to go" in run(folder, *search).output


def test_failed_trials_do_not_end_a_study_and_a_loss_is_minimised(folder):
    (folder / "conf/experiment").mkdir()
    (folder / "conf/experiment/search.yaml").write_text(
        "# @package _global_\ndefaults: [override /hydra/sweeper: optuna]\n"
        "objective: {score: loss, mode: min}\n"
        f"hydra: {{sweeper: {{n_trials: 6, n_jobs: 2, params: {{{BITS}: 'choice(2,8,99)'}}}}}}"
    )
    run(folder, "-m", *FAULTY, "experiment=search", code=2)
    study = study_in(folder)
    states = {trial.params[BITS]: trial.state.name for trial in study.trials}
    assert len(study.trials) == 6 and states == {"2": "COMPLETE", "8": "COMPLETE", "99": "FAIL"}
    losses = [r["optimized"]["val_score"] for r in results(folder).values() if "optimized" in r]
    assert study.best_trial.user_attrs["objectives"]["val_score"] == min(losses) < max(losses)


def test_a_best_trial_names_the_file_of_its_size_and_of_its_latency(tmp_path, capsys):
    root = tmp_path
    directory = write_run(root, "a", size=100, latency=3.0, onnx=make_file(size=160, latency=0.5))
    job = Job(overrides=[], invocation=Invocation(), root=root, directory=directory)
    study = optuna.create_study(directions=["minimize", "minimize"])
    tell_outcome(study, study.ask(), job, ("bytes", "latency_ms"))
    show_best_trials(study, root)
    assert "bytes 100 (model.safetensors), latency_ms 0.5 (model.onnx)" in capsys.readouterr().out


def test_a_trial_that_was_killed_half_drawn_keeps_its_values_and_gets_the_rest():
    space = {"a": IntDistribution(2, 8, step=3), "b": FloatDistribution(0.1, 1, log=True)}
    space["c"] = CategoricalDistribution(["[1,2]", "null"])
    trial = optuna.create_study().ask({"a": space["a"]})
    drawn = trial.params["a"]
    overrides = trial_overrides(trial, space)
    assert overrides == [f"a={drawn}", f"b={trial.params['b']}", f"c={trial.params['c']}"]
    assert trial.distributions == space


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=0,1", "hydra.sweeper.objectives=[score]"], "val_score"),
        (["sede=0,1"], 'Did you mean "seed"'),
        (["seed=0,1", "hydra.sweeper.direction=minimize"], "does not fit"),
        (["+hydra.sweeper.params.checkpoint.keep_lats='choice(1,2)'"], 'mean "keep_last"'),
        ([], "nothing to search"),
    ],
)
def test_a_wrong_study_is_refused(tmp_path, overrides, message):
    assert message in run(tmp_path, *OPTUNA, *QUICK, *overrides, code=2).output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("range(2,9,3)", IntDistribution(2, 8, step=3)),
        ("range(8,2,-2)", IntDistribution(4, 8, step=2)),
        ("range(0,1,0.5)", CategoricalDistribution(["0.0", "0.5"])),
        ("int(interval(1,4))", IntDistribution(1, 4)),
        ("tag(log,interval(0.1,1))", FloatDistribution(0.1, 1, log=True)),
        ("[1,2],'a b',null", CategoricalDistribution(["[1,2]", "'a b'", "null"])),
    ],
)
def test_overrides_become_distributions(text, expected):
    assert distribution(OverridesParser.create().parse_override(f"key={text}")) == expected
