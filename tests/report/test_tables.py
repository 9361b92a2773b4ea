"""Every table gives each file its own figures, with their uncertainty."""

import re
from pathlib import Path

import attrs
import pytest

from runner.report import run_table, sweep_table
from runner.runs import result_file
from runner.runs.result import FailedExport, Note, Timing
from tests.report.made_up import make_file, make_module, make_result, write_run
from tests.report.page import report
from tests.sweeps.project import rows

RELEASED = Path(__file__).parents[1] / "samples/runs-1/finished-ebbe5856bb84/result.json"

# The packed file is the smaller one, and the exported one wins the race.
PACKED = make_file(
    "model.safetensors",
    score=0.94,
    size=100,
    latency=2.7,
    drop_error=0.0031,
    agreement=0.991,
    speedup_interval=(0.61, 0.92),
    unsteady=True,
)
ONNX = make_file(
    score=0.93,
    size=160,
    latency=1.28,
    drop_error=0.0042,
    agreement=0.982,
    speedup_interval=(1.51, 1.6),
)
BOTH = make_result(
    PACKED, ONNX, test_samples=1359, benchmark=Timing(input_shapes=[[1, 3, 224, 224]])
)
REJECTED = make_result(PACKED, attrs.evolve(ONNX, rejected="it agrees on 3 of 36 samples"))
FAILED = make_result(PACKED, FailedExport("The disk is full."))


@pytest.fixture
def shown(capsys):
    def show(result):
        run_table.show_result(result, Path("outputs/run"))
        return capsys.readouterr().out

    return show


def words_of_row(output, name, below=0):
    lines = output.splitlines()
    index = next(index for index, line in enumerate(lines) if name in line)
    return " ".join(lines[index + below].split())


def test_the_runs_table_has_a_row_for_each_file(shown):
    output = shown(BOTH)
    assert words_of_row(output, "float model") == "float model torch 0.9500 400 bytes 2.000"
    assert [words_of_row(output, "model.safetensors", line) for line in (0, 1)] == [
        "model.safetensors torch 0.9400 0.0100 0.9910 100 bytes 4.00x 2.700 ~0.74x",
        "+/-0.0031 0.61-0.92",
    ]
    assert [words_of_row(output, "model.onnx", line) for line in (0, 1)] == [
        "model.onnx onnxruntime 0.9300 0.0200 0.9820 160 bytes 2.50x 1.280 1.56x",
        "(ship) +/-0.0042 1.51-1.60",
    ]
    for said in ("1,359 samples", "input [1, 3, 224, 224]", "~ The timings", "Ship model.onnx."):
        assert said in output
    assert max(len(line) for line in output.splitlines()) <= 102
    files = ["model.safetensors", "model.onnx", "result.json"]
    assert output.splitlines()[-3:] == [f"  outputs/run/{name}" for name in files]


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_narrow_terminal_breaks_no_figure(shown, runs, capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    outputs = [shown(BOTH)]
    sweep_table.show_report(runs)
    outputs.append(capsys.readouterr().out)
    for output in outputs:
        rules = re.findall("─+", output)
        assert rules and all(len(rule) <= width for rule in rules)
        for figure in ("0.9300", "+/-0.0042", "0.9820", "160 bytes", "2.50x", "1.51-1.60"):
            assert figure in output


def test_a_drop_is_positive_when_a_lower_score_is_better(shown):
    result = make_result(make_file("model.safetensors", score=1.25), mode="min")
    assert "1.2500 0.3000" in words_of_row(shown(result), "model.safetensors")


def test_a_rejected_a_failed_and_a_useless_file_are_not_for_shipping(shown):
    output = shown(REJECTED)
    assert words_of_row(output, "model.onnx", 1).startswith("(rejected)")
    assert "Ship model.safetensors." in output

    output = shown(FAILED)
    assert words_of_row(output, "onnx") == "onnx export failed" and "model.onnx" not in output

    output = shown(make_result(make_file("model.safetensors", size=410, latency=2.0)))
    assert "Ship the float model" in output and "(ship)" not in output


def test_a_result_of_the_first_release_shows_what_it_has(shown):
    output = shown(result_file.read(RELEASED))
    row = "model.safetensors torch 0.4485 0.0000 - 1.8 kB 1.51x 0.315 0.21x"
    assert words_of_row(output, "model.safetensors") == row
    assert not re.search(r"None|\+/-|interval|samples", output)


def test_normalization_layers_are_counted_and_a_large_float_module_is_named(shown):
    def unsupported(name, kind, size):
        return make_module(name, kind, size=size, skipped=f"{kind} is not supported")

    modules = [make_module("fc", size=4000), unsupported("rnn", "GRU", 4000)]
    modules += [unsupported(f"block{number}.norm", "LayerNorm", 50) for number in range(25)]
    modules += [unsupported("bn1", "BatchNorm2d", 600), unsupported("act", "PReLU", 4)]
    output = shown(make_result(make_file("model.safetensors", size=10_000), modules=modules))
    assert [line for line in output.splitlines() if "Left float" in line] == [
        "Left float, with 40% of the packed file: rnn (GRU is not supported).",
        "Left float: 26 normalization layers, 1 small module (PReLU is not supported).",
    ]
    assert "1 of 29 modules are compressed." in output


def test_a_reason_for_each_module_does_not_give_a_line_for_each(shown):
    unfused = {f"fc{number}": f"it has {number} columns" for number in range(50)}
    output = shown(make_result(PACKED, attrs.evolve(ONNX, unfused=unfused)))
    assert output.count("Computed in float in model.onnx") == 4 and "47 other modules" in output


def test_a_benchmark_shows_the_float_model_too(capsys):
    times = {"p50_ms": 2.0, "p90_ms": 3.0, "p99_ms": 4.0, "samples_per_second": 500}
    paired = {"speedup": 1.5, "speedup_interval": [1.2, 1.9], "unsteady": True}
    benchmark = {"batch_size": 1, "threads": 2, "parameters": 9, "macs": 8, "notes": []}
    benchmark |= {"float_backends": {"torch": times}, "backends": {"onnxruntime": times | paired}}
    run_table.show_benchmark({**benchmark, "input_shapes": [[1, 64]]})
    output = capsys.readouterr().out
    assert words_of_row(output, "float model") == "float model, torch 2.000 3.000 4.000 500"
    assert words_of_row(output, "onnxruntime").endswith("500 ~1.50x")
    assert words_of_row(output, "onnxruntime", 1) == "1.20-1.90"
    assert "(input [1, 64]) on 2 threads" in output


@pytest.fixture
def runs(root):
    for folder, result in {"both": BOTH, "rejected": REJECTED, "failed": FAILED}.items():
        write_run(root, folder, folder, result=result)
    return root


def test_the_sweeps_table_has_a_row_for_each_file(runs, capsys):
    sweep_table.show_report(runs)
    output = capsys.readouterr().out
    assert words_of_row(output, "both").partition("finished ")[2] == (
        "model.safetensors 0.9400 0.0100 +/-0.0031 0.9910 100 bytes 4.00x ~0.74x (0.61-0.92) 4 of 4"
    )
    assert words_of_row(output, "both", 1) == (
        "model.onnx (ship) 0.9300 0.0200 +/-0.0042 0.9820 160 bytes 2.50x 1.56x (1.51-1.60)"
    )
    assert words_of_row(output, "failed", 1) == "onnx: export failed"
    assert words_of_row(output, "rejected", 1).startswith("model.onnx (rejected)")
    assert "1,359 samples" in output and "input [1, 3, 224, 224]" in output


def test_the_csv_keeps_its_released_columns_and_each_group_describes_one_file(runs):
    report(runs)
    both, failed, rejected = rows(runs.parent)
    figures = ["score", "val_score", "bytes", "latency_ms", "backend"]
    released = ["run", "status", "name", "seed", "optimization", "optimization.recipe", "metric"]
    released += [*figures, *(f"baseline_{name}" for name in figures), "contended", "error"]
    assert list(both)[: len(released) + 1] == [*released, "command"]

    def group(prefix):
        return [both[prefix + name] for name in ("score", "bytes", "latency_ms", "backend")]

    assert group("") == group("packed_") == ["0.94", "100", "2.7", "torch"]
    assert group("onnx_") == ["0.93", "160", "1.28", "onnxruntime"]
    assert (both["ship"], both["test_samples"]) == ("model.onnx", "1359")
    assert (both["onnx_speedup"], both["onnx_speedup_low"]) == ("1.5625", "1.51")
    assert (failed["onnx_error"], failed["onnx_bytes"]) == ("The disk is full.", "")
    assert rejected["onnx_rejected"] and rejected["ship"] == "model.safetensors"


def test_the_page_has_a_row_and_a_dot_for_each_file(runs):
    page = report(runs)
    table = {(row["optimization"], row["File"]): list(row.values())[-7:] for row in page.rows()}
    assert table["both", "model.safetensors on torch"] == [
        *("0.9400", "0.0100 ± 0.0031", "0.9910", "100 bytes", "4.00×"),  # noqa: RUF001
        *("~0.74× 0.61-0.92", "size"),  # noqa: RUF001
    ]
    assert table["both", "model.onnx ship on onnxruntime"] == [
        *("0.9300", "0.0200 ± 0.0042", "0.9820", "160 bytes", "2.50×"),  # noqa: RUF001
        *("1.56× 1.51-1.60", "speed"),  # noqa: RUF001
    ]
    assert table["rejected", "model.onnx rejected on onnxruntime"][-1] == "", "it is on no front"
    assert not any(table["failed", "onnx export failed"]) and "The disk is full." in page.text
    assert "both model.onnx: 0.9300 at 1.56x" in page.text
    assert "both model.onnx: 0.9300 at 160 bytes" in page.text


def test_the_speed_front_is_of_paired_speed_ups_not_of_latencies(root):
    # The machine was slow while `better` was timed, for its float model too.
    for recipe, latency, speedup in (("better", 5.0, 3.0), ("worse", 1.0, 2.0)):
        file = attrs.evolve(make_file("model.safetensors", latency=latency), speedup=speedup)
        write_run(root, recipe, recipe, result=make_result(file))
    table = report(root).table()
    assert "speed" in table["better"]["Pareto front"]
    assert "speed" not in table["worse"]["Pareto front"]


def test_escape_codes_in_a_result_stay_text(root, shown, capsys):
    code = "\x1b[2J"
    result = make_result(
        attrs.evolve(PACKED, rejected=None),
        attrs.evolve(ONNX, rejected=code, unfused={code: code}),
        metric=code,
        modules=[make_module(code, skipped=code), make_module(code, note=code)],
        notes=[Note(code)],
    )
    output = shown(result)
    write_run(root, f"run{code}", code, result=result)
    sweep_table.show_report(root)
    sweep_table.show_failure("runner", code, Path(code))
    run_table.show_plan(result.modules, 100, 400)
    run_table.show_metrics({code: 1.0})
    output += "".join(capsys.readouterr())
    assert "\x1b" not in output and r"Note: \x1b[2J" in output
