"""Write the README.md of a run: its files and their figures, and how to use the one to ship."""

import re
from collections.abc import Mapping, Sequence

from rich import filesize
from torch import Tensor

from runner.console.text import escape_line, first_few, shell_command
from runner.report import figures, snippet
from runner.report.figures import format_ratio, format_score
from runner.report.snippet import FileCall, ModelInterface
from runner.runs.directory import README_MARK
from runner.runs.result import FailedExport, FileFigures, Result, TokenRate

_MAX_LISTED_LABELS = 12
# What starts markup inside a line. An underscore inside a word does not, nor a lone [1, 2].
_MARKUP = re.compile(r"[\\`*<>&|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]")


def readme(
    title: str, result: Result, interface: ModelInterface, call: FileCall | None, *, is_ours: bool
) -> str:
    """Return the README's text.

    Args:
        call: runs the file to ship or, if that is the packed one, the best exported file.
        is_ours: the model is a built-in or Hugging Face one, which `runner.load` can build.
    """
    blocks = [README_MARK, f"# Run of {_text(title)}"]
    blocks += ["## Files", _table(result), _conditions(result), _what_to_ship(result)]
    blocks += _token_speeds(result)
    notes = [f"- Note: {_text(note.text)}" for note in result.notes]
    if notes:
        blocks.append("\n".join(notes))
    blocks += ["## Inputs and outputs", _describe_interface(interface)]
    if call is not None:
        install = shell_command(["pip", "install", *snippet.packages(interface, call)])
        blocks += [
            f"## Run {_text(call.file)} without Shrink Runner",
            f"In this folder, after `{install}`. Put your own data in `sample`.",
            f"```python\n{snippet.script(interface, call)}```",
        ]
    loading = 'runner.load(".")' if is_ours else 'runner.load(".", MyNet())'
    predicting = "runner run=. task=predict"
    if interface.reads_new_inputs:
        predicting += " predict.input=FILE"  # Without it, the task needs the training data.
    blocks += [
        "## With Shrink Runner",
        f"`{loading}` gives the model in {result.packed.file}, and `{predicting}` writes its "
        "answers. config.yaml has all the settings, and result.json all the figures.",
    ]
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    """Escape users' text, so that it is shown as it is. It must not begin a line."""
    return _MARKUP.sub(r"\\\g<0>", escape_line(text))


def _table(result: Result) -> str:
    baseline = result.baseline
    headings = ["File", "Runs on", "Size", f"Test {result.metric}", "Agreement"]
    headings += ["Latency (ms)", "Speed"]
    float_row = ["(the float model)", baseline.backend or "", filesize.decimal(baseline.bytes)]
    float_row += [format_score(baseline.score), "", f"{baseline.latency_ms:.3f}", ""]
    rows = [headings, ["---"] * len(headings), float_row]
    rows += [_file_row(result, file) for file in result.files]
    for file in result.unmeasured_files:
        rows.append([file.file, "(not measured)", filesize.decimal(file.bytes)])
    for name, entry in result.exports.items():
        if isinstance(entry, FailedExport):
            rows.append([name, "(the export failed)"])
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)


def _file_row(result: Result, file: FileFigures) -> list[str]:
    name = ", ".join([file.file, *file.parts])
    verdict = figures.file_verdict(result, file)
    if verdict:
        name += f" ({verdict})"
    return [
        name,
        file.backend,
        filesize.decimal(file.bytes),
        format_score(file.score),
        format_score(file.agreement),
        f"{file.latency_ms:.3f}",
        format_ratio(file.speedup),
    ]


def _token_speeds(result: Result) -> list[str]:
    def rate(of: TokenRate) -> str:
        return f"{of.per_second:,.1f} tokens a second ({format_ratio(of.speedup)})"

    return [
        f"With {_text(file.file)}, a prompt of {file.tokens.prompt_tokens} is read at "
        f"{rate(file.tokens.prompt)}, and text is generated at {rate(file.tokens.generating)}."
        for file in result.files
        if file.tokens
    ]


def _conditions(result: Result) -> str:
    race = result.benchmark
    timed = figures.describe_timing(race.batch_size, race.threads, race.input_shapes)
    scored = ""
    if result.test_samples is not None:
        scored = f", on {figures.format_count(result.test_samples, 'test sample')}"
    return (
        f"Each file was reloaded and scored in its own runtime{scored}. Agreement is with the "
        f"float model, and speed is against its fastest runtime, for {timed}."
    )


def _what_to_ship(result: Result) -> str:
    if result.ship is None:
        return "No file is clearly smaller or faster than the float model."
    if result.ship == result.packed.file:
        return f"Ship {_text(result.ship)}. It needs Shrink Runner to run."
    return f"Ship {_text(result.ship)}."


def _describe_interface(interface: ModelInterface) -> str:
    lines = []
    if interface.guide is not None:
        lines.append(f"- Preprocessing: {_text(interface.guide.summary)}")
    lines.append(f"- Inputs, as they were timed: {_describe(interface.inputs)}")
    lines.append(f"- Outputs: {_describe(interface.outputs)}")
    if interface.objective.labels:
        lines.append(f"- Classes, numbered from 0: {_list_labels(interface.objective.labels)}")
    return "\n".join(lines)


def _describe(tensors: Mapping[str, Tensor]) -> str:
    return "; ".join(
        f"{_text(name)}, {snippet.type_name(tensor)} {list(tensor.shape)}"
        for name, tensor in tensors.items()
    )


def _list_labels(labels: Sequence[str]) -> str:
    listed = first_few([f'"{label}"' for label in labels], _MAX_LISTED_LABELS)
    if len(labels) > _MAX_LISTED_LABELS:
        listed += ", in model_info.json"
    return _text(listed)
