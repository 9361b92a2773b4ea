"""Do `task=generate`: write text with a run's packed model, or with one of its files."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from runner import registry
from runner.compression.tensor.calls import OpenDecoder
from runner.config.settings import Node, Settings
from runner.console import print_message
from runner.console.progress import track
from runner.console.text import escape_line
from runner.errors import UserError, suggest
from runner.exporting.contract import Exporter
from runner.parsing.text import read_text
from runner.pipeline.stages.backends import file_decoder
from runner.pipeline.stages.predict import read_new_inputs, write_columns
from runner.runs.directory import RunDirectory
from runner.workload.generation import Generation, Prompt
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


def check_request(settings: Settings) -> None:
    """Refuse a command that names nothing to generate from, or two things."""
    has_prompt = settings.generate.prompt is not None
    if has_prompt == bool(settings.predict.input):
        raise UserError(
            "task=generate: give either a text, as in 'generate.prompt=\"Paris is\"', or a file "
            "or folder of inputs as predict.input."
        )
    if has_prompt and settings.predict.output:
        raise UserError("predict.output: takes the texts for predict.input. A prompt's is printed.")


def chosen_exporter(
    file: str, run: RunDirectory, exporters: Mapping[str, Exporter]
) -> Exporter | None:
    """Find the exporter of `generate.file`, by its name or its file's. None is the packed file."""
    if file == run.packed.name:
        return None
    # `task=export` may have written files that the run's config does not name.
    exporters = dict(exporters)
    for name in set(registry.exporters.names()) - set(exporters):
        with suppress(UserError):  # Its library is not installed.
            other = registry.exporters.get(name)()
            if (run.path / other.file_name).exists():
                exporters[name] = other
    by_name = {**exporters, **{exporter.file_name: exporter for exporter in exporters.values()}}
    if file not in by_name:
        known = suggest(file, [run.packed.name, *by_name])
        raise UserError(f'generate.file: "{file}" is none of this run\'s files.{known}')
    exporter = by_name[file]
    if not exporter.backend:
        raise UserError(f"generate.file: {exporter.file_name} has no runtime on this machine.")
    if not (run.path / exporter.file_name).exists():
        raise UserError(f"generate.file: {exporter.file_name} is missing. task=export writes it.")
    return exporter


def generate(
    model: nn.Module,
    exporter: Exporter | None,
    run: RunDirectory,
    output: Path,
    settings: Settings,
    workload: Workload,
) -> list[str]:
    """Print the text for a prompt, or write those for `predict.input` to `output`."""
    generation = workload.layout.generation
    if generation is None:
        raise UserError(
            f"task=generate: {type(model).__name__} writes no text. It takes a causal, T5 or "
            "Whisper model from model=hf. For any other, use task=predict."
        )
    open_decoder: OpenDecoder = partial(generation.in_torch, model)
    if exporter is not None:
        session = exporter.open(run.path / exporter.file_name, torch.get_num_threads())
        takes_mask = workload.data.info.kind != "language_model"
        open_decoder = file_decoder(exporter, session, generation, takes_mask)

    options = settings.generate
    names, prompts = _prompts(generation, settings, workload)
    started = time.perf_counter()
    with torch.no_grad():
        written = [
            generation.write(open_decoder, prompt, options.max_tokens)
            for prompt in track(prompts, "Generating", len(names))
        ]
    seconds = time.perf_counter() - started

    texts = [one.text for one in written]
    file = run.packed.name if exporter is None else exporter.file_name
    tokens = sum(one.tokens for one in written)
    log.info("%s wrote %d tokens in %.1f s", file, tokens, seconds)
    cut = sum(one.is_cut for one in written)
    if cut:
        log.info("%d text(s) ended at generate.max_tokens, or at the model's own limit.", cut)
    if options.prompt is None:
        write_columns(output, {"input": np.array(names), "text": np.array(texts)})
        log.info("Wrote %d texts to %s", len(texts), output)
    else:
        print_message("\n".join(map(escape_line, texts[0].splitlines())))
    return texts


def _prompts(
    generation: Generation, settings: Settings, workload: Workload
) -> tuple[list[str], Iterable[Prompt]]:
    """Return a name for each input, and their prompts. A text file has a prompt a line."""
    path = settings.predict.input
    chat = settings.generate.chat
    if not path:
        texts = {"generate.prompt": str(settings.generate.prompt)}
    elif chat or Path(path).suffix.lower() == ".txt" or workload.data.info.kind == "language_model":
        texts = _lines(Path(path), settings.data)
    else:
        loader, names = read_new_inputs(path, workload.data)
        return names, (prompt for inputs, _ in loader for prompt in generation.prompts(inputs))

    prompts = []
    for place, text in texts.items():
        try:
            prompts.append(generation.prompt(text, chat=chat))
        except UserError as error:
            raise UserError(f"{place}: {error}") from error
    return list(texts.values()), prompts


def _lines(path: Path, data: Node) -> dict[str, str]:
    """Read the lines that are not blank, by their place."""
    if not path.is_file():
        raise UserError(f'predict.input: "{path}" is no file. Give one with a prompt a line.')
    key = "data.encoding" if "encoding" in data else None
    lines = read_text(path, encoding=data.get("encoding"), encoding_key=key).splitlines()
    texts = {f"{path}, line {at}": line for at, line in enumerate(lines, start=1) if line.strip()}
    if not texts:
        raise UserError(f"predict.input={path}: is empty. Write one prompt a line.")
    return texts
