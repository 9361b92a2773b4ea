import os
import shlex
import signal
import subprocess
import sys

import pytest
from hydra.types import RunMode

from runner.hydra_app.batch_loader import BatchLoader
from runner.hydra_app.compose import make_hydra
from tests.command import QUICK, Running, run
from tests.sweeps.project import FAULTY, has_ended, packed, results, rows, steps

WITHOUT_TORCH = """
import sys
from runner.cli import main
main(sys.argv[1:])
assert "torch" not in sys.modules
"""


def test_a_sweep_trains_once_and_a_repeat_does_nothing(folder, alone):
    name, expected, count = alone
    run(folder, "-m", *FAULTY, "optimization=int8,int4")
    assert len(steps(folder)) == count
    assert packed(folder)[name] == expected
    found = results(folder)
    assert sorted(result["stages"]["train"] for result in found.values()) == ["ran", "reused"]
    assert len({result["baseline"]["score"] for result in found.values()}) == 1
    assert not any(result["benchmark"]["contended"] for result in found.values())

    times = {path: (path / "result.json").stat().st_mtime_ns for path in found}
    command = [sys.executable, "-c", WITHOUT_TORCH, "-m", *FAULTY, "optimization=int4,int8"]
    again = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert again.stdout.count("skipped") == 2

    run(folder, "-m", *FAULTY, "optimization=int8,none")
    assert len(steps(folder)) == count
    assert times == {path: (path / "result.json").stat().st_mtime_ns for path in found}
    assert sorted(row["optimization"] for row in rows(folder)) == ["int4", "int8", "none"]


def test_module_rules_and_lists_are_swept_and_each_command_finds_its_run(folder):
    bits = "+optimization.module_name_configs.head.quantize.bits=2,3"
    names = 'name=\'../<script> $(touch x) "é" ' + "n" * 300 + "'"
    ended = run(folder, "-m", *QUICK, bits, "callbacks=[],[logging]", names)
    assert ended.output.count("\nJob ") == 2, "jobs that differ only in an observer are one run"
    found = results(folder)
    heads = [m["bits"] for r in found.values() for m in r["modules"] if m["name"] == "head"]
    assert sorted(heads) == [2, 3]
    for directory, result in found.items():
        single = run(folder, *shlex.split(result["command"])[1:])
        assert single.directory == directory
        assert "This run is finished" in single.output
    assert {path.name for path in folder.iterdir()} == {"outputs", "conf", "faults.py"}


@pytest.mark.parametrize(
    "names", [r"name=a\${x}", r"name='a\${x}','b ${seed}',c\${x}", "name='\x1b[2Ja'"]
)
def test_a_printed_command_works_when_pasted(folder, names):
    output = run(folder, "-m", *QUICK, "trainer.max_epochs=0", "optimization=none", names).output
    assert "\x1b" not in output
    assert len(rows(folder)) == len(names.split(","))
    for row in rows(folder):
        pasted = row["command"].replace("runner", r"printf '%s\0'", 1)
        words = subprocess.run(["bash", "-c", pasted], capture_output=True, text=True).stdout
        single = run(folder, *words.split("\0")[:-1])
        assert single.directory.name == row["run"] and "This run is finished" in single.output


def test_no_failure_stops_the_rest_and_a_repeat_retries(folder, alone):
    (folder / "armed").touch()
    kinds = ["raise", "exit", "kill", "segfault", "none"]
    (folder / "conf/experiment").mkdir()
    for kind in kinds:
        (folder / f"conf/experiment/{kind}.yaml").write_text(
            f"# @package _global_\nname: {kind}\ncallbacks: {{fault: {{kind: {kind}}}}}"
        )
    sweep = ("-m", *FAULTY, "optimization=int4", f"experiment={','.join(kinds)}")
    ended = run(folder, *sweep, code=1)
    causes = {"raise": "dog", "exit": "code 0", "kill": "SIGKILL", "segfault": "SIGSEGV"}
    listed = ended.output.partition("4 of 5 jobs failed")[2]
    for directory, result in results(folder).items():
        if cause := causes.pop(directory.name.split("-")[0], None):
            assert result["status"] == "failed"
            assert cause in result["error"] and cause in (directory / "runner.log").read_text()
            assert cause in listed and directory.name in listed
    assert not causes
    assert list(packed(folder).values()) == [alone[1]], "it took over from jobs that had died"

    run(folder, *sweep[:-1], "experiment=kill,none")
    assert list(packed(folder).values()) == [alone[1]] * 2


def test_a_job_with_a_missing_file_fails_alone_until_the_file_is_there(folder):
    sweep = ("-m", *QUICK, "trainer.max_epochs=0", "weights=null,w.pt")
    assert 'weights: "w.pt" does not exist' in run(folder, *sweep, code=2).output
    assert sorted(row["status"] for row in rows(folder)) == ["failed", "finished"]
    (folder / "w.pt").write_text("no weights")
    run(folder, *sweep, code=2)
    [failed] = [row for row in rows(folder) if row["status"] == "failed"]
    assert "does not exist" not in failed["error"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_sweep_and_its_job_and_a_repeat_goes_on(folder, alone, number):
    (folder / "armed").touch()
    job = (*FAULTY, "callbacks.fault.kind=wait")
    running = Running(folder, "-m", *job, "optimization=int4,int8")
    running.wait_for((folder / "waiting").exists)
    pid = int((folder / "waiting").read_text())
    os.kill(running.pid, number)
    if number == signal.SIGINT:
        os.kill(pid, number)  # as a terminal does
    ended = running.wait()
    assert ended.code == (-number if number == signal.SIGKILL else 128 + number)
    assert has_ended(pid) and not results(folder) and "Traceback" not in ended.output

    run(folder, "-m", *job, "optimization=int4")
    assert packed(folder) == {alone[0]: alone[1]}
    assert [result["stages"]["train"] for result in results(folder).values()] == ["resumed"]
    assert number == signal.SIGKILL or len(steps(folder)) == alone[2]


def test_a_waiting_job_takes_over_from_a_trainer_that_dies(folder, alone):
    (folder / "armed").touch()
    trainer = Running(folder, "-m", *FAULTY, "callbacks.fault.kind=wait")
    trainer.wait_for((folder / "waiting").exists)
    pid = int((folder / "waiting").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        second = Running(folder, *FAULTY, "optimization=int4")
        second.wait_for("Waiting for the run that trains")
    finally:
        os.kill(pid, signal.SIGKILL)
    ended = second.wait()
    assert (ended.packed, ended.result["stages"]["train"]) == (alone[1], "resumed")
    assert trainer.wait().code == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sede=1", 'Did you mean "seed"'),
        ("sede=1,2", 'Did you mean "seed"'),
        ("checkpoint.keep_last=0", "checkpoint.keep_last"),
        ("hydra.run.dir=here", "output_root"),
        ("run=a,b", "output_root"),
        ("hydra.sweep.dir=here", "output_root"),
        ("optimizer.lr=interval(0.1,1)", "hydra/sweeper=optuna"),
        ("optimizer.lr=range(0,1000000000000)", "more than 10,000"),
        ("optimization=glob(nothing*)", "no values"),
    ],
)
def test_what_is_wrong_with_the_whole_sweep_is_refused_at_once(tmp_path, override, message):
    output = run(tmp_path, "-m", *QUICK, "name=a,b", override, code=2).output
    assert message in output and "Traceback" not in output
    assert not list(tmp_path.iterdir())


def test_a_config_can_hold_the_grid(folder):
    (folder / "conf/experiment").mkdir()
    (folder / "conf/experiment/grid.yaml").write_text(
        "# @package _global_\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {optimization: 'int4,none'}}}"
    )
    output = run(folder, *FAULTY, "experiment=grid", "task=plan").output
    assert output.count("Predicted file") == 2
    assert not results(folder)


def test_a_batch_composes_as_single_runs_do():
    plain = make_hydra().config_loader
    batch = BatchLoader(plain.get_search_path())
    for overrides in (
        ["optimization.global_config.quantize.bits=2", "model.channels=[4,4,4]", "seed=3"],
        ["experiment=growing", "callbacks=[early_stopping]"],
        [],
    ):
        given = ("runner", overrides, RunMode.RUN)
        assert batch.load_configuration(*given) == plain.load_configuration(*given)
