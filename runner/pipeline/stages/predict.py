"""Do `task=predict`: write the answers for the test split or for new inputs, as CSV or npz."""

import csv
import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs, call
from runner.config.settings import RUN_DIRECTORY, Settings
from runner.console.text import escape_csv_cell
from runner.data import batches
from runner.data.batches import Batches
from runner.errors import UserError
from runner.system.atomic import atomic_path
from runner.training.supervised import Predictor
from runner.training.trainers import Trainers
from runner.workload.lightning.transfer import lent_transfer_hooks
from runner.workload.logits import warn_of_probabilities
from runner.workload.model_task import model_task
from runner.workload.objective import IGNORED
from runner.workload.run_data import RunData
from runner.workload.workload import Workload

log = logging.getLogger(__name__)

Columns = dict[str, Any]


def output_path(settings: Settings, run_directory: Path) -> Path:
    """Return the file to write. Refuse one that would overwrite the user's data."""
    options = settings.predict
    if not options.output:
        return run_directory / (
            "generated.csv" if settings.task == "generate" else "predictions.csv"
        )
    output = Path(options.output.replace(RUN_DIRECTORY, str(run_directory)))
    if output.suffix.lower() not in (".csv", ".npz"):
        raise UserError(f'predict.output: "{output}" must end in .csv or .npz.')
    inputs = {"predict.input": options.input, "data.path": settings.data.get("path")}
    for key, path in inputs.items():
        if path and output.resolve().is_relative_to(Path(path).resolve()):
            raise UserError(f'predict.output: "{output}" would change {key}. Choose another place.')
    return output


def predict(
    model: nn.Module, new_inputs: str | None, output: Path, workload: Workload, trainers: Trainers
) -> Tensor:
    """Write the answers, and return the model's outputs; for a language model, its next tokens."""
    workload.layout.require_forward("predicting")
    names = None
    if new_inputs is None:
        loader = workload.data.loaders.test
    else:
        loader, names = read_new_inputs(new_inputs, workload.data)
    task = workload.task
    declared = model_task(model)
    own_columns: dict[str, list[Any]] = defaultdict(list)

    def answer(inputs: Inputs) -> Tensor:
        outputs = call(model, inputs)
        task.learn(model, outputs)
        if declared is not None and declared.answers is not None:
            for name, values in declared.answers(model, inputs).items():
                own_columns[name] += values
        prediction = task.objective.prediction(outputs).cpu()
        return prediction.float() if prediction.dtype == torch.bfloat16 else prediction

    predictor = Predictor(model, workload, answer)
    trainer = trainers.for_scoring()
    datamodule = workload.data.datamodule
    if datamodule is not None:
        datamodule.trainer = trainer
    with lent_transfer_hooks(predictor, datamodule, model):
        parts: Any = trainer.predict(predictor, loader)
    predictions = _join(parts)

    if task.objective.form.kind == "logits":
        warn_of_probabilities(predictions)
    columns = {name: np.array(values) for name, values in own_columns.items()}
    inputs = np.array(names or range(len(predictions)))
    columns = columns or task.objective.columns(predictions)
    if output.suffix.lower() == ".npz":
        columns = {**columns, "outputs": predictions.numpy()}
    write_columns(output, {"input": inputs, **(columns or {"output": predictions.numpy()})})
    log.info("Wrote %d predictions to %s", len(predictions), output)
    return predictions


def read_new_inputs(path: str, data: RunData) -> tuple[Batches, list[str]]:
    source = data.source
    if source is None:
        raise UserError("predict.input: a LightningDataModule can't read new files. Leave it out.")
    if not Path(path).exists():
        raise UserError(f'predict.input: "{path}" does not exist. Check the path.')
    new = source.read_inputs(Path(path), data.info)
    loader = batches.of_dataset(
        new.samples, source.batch_size, source.num_workers, seed=0, shuffle=False
    )
    return loader, new.names


def _join(batches: list[Tensor]) -> Tensor:
    """Join batches whose other axes may differ in size. Short ones are filled with NaN or -100."""
    sizes = [max(axis) for axis in zip(*(batch.shape[1:] for batch in batches), strict=True)]
    padded = []
    for batch in batches:
        if list(batch.shape[1:]) != sizes:
            filler = torch.nan if batch.is_floating_point() else IGNORED
            whole = batch.new_full((len(batch), *sizes), filler)
            whole[tuple(map(slice, batch.shape))] = batch
            batch = whole
        padded.append(batch)
    return torch.cat(padded)


def write_columns(path: Path, columns: Columns) -> None:
    """Write arrays with a row for each sample, as npz or CSV by the suffix."""
    with atomic_path(path) as partial:
        if path.suffix.lower() == ".npz":
            with partial.open("wb") as file:
                np.savez(file, **columns)
        else:
            _write_csv(partial, columns)


def _write_csv(path: Path, columns: Columns) -> None:
    """A value with several numbers for each sample becomes the columns name_0, name_1, ..."""
    tables = {name: values.reshape(len(values), -1) for name, values in columns.items()}
    header = []
    for name, table in tables.items():
        if table.shape[1] == 1:
            header.append(name)
        else:
            header += [f"{name}_{index}" for index in range(table.shape[1])]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        for row in zip(*tables.values(), strict=True):
            writer.writerow(escape_csv_cell(str(cell)) for cells in row for cell in cells)
