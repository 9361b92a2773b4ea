"""Do `task=predict`: write the answers for the test split or for new inputs, as CSV or npz."""

import csv
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import tensors
from runner.config.settings import Settings
from runner.console.text import escape_csv_cell
from runner.data import batches
from runner.data.batches import Batches
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.system.atomic import atomic_path
from runner.training.supervised import Predictor
from runner.training.trainers import Trainers
from runner.workload.lightning.transfer import lent_transfer_hooks
from runner.workload.logits import as_logits, class_axis, one_per_class, warn_of_probabilities
from runner.workload.run_data import RunData
from runner.workload.workload import Workload

log = logging.getLogger(__name__)

Columns = dict[str, Any]


def output_path(settings: Settings, run_directory: Path) -> Path:
    """Return the file to write. Refuse one that would overwrite the user's data."""
    options = settings.predict
    if not options.output:
        return run_directory / "predictions.csv"
    output = Path(options.output)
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
    info = workload.data.info_if_known
    names = None
    if new_inputs is None:
        loader = workload.data.loaders.test
    else:
        loader, names = _read_new_inputs(new_inputs, workload.data)

    gives_tokens = info is not None and info.kind == "language_model"
    predictor = Predictor(model, workload.layout, tokens=gives_tokens)
    trainer = trainers.for_scoring()
    datamodule = workload.data.datamodule
    if datamodule is not None:
        datamodule.trainer = trainer
    with lent_transfer_hooks(predictor, datamodule, model):
        parts: Any = trainer.predict(predictor, loader)
    outputs = torch.cat(parts)

    columns: Columns = {"input": np.array(names or range(len(outputs)))}
    if info is not None and info.kind == "classification":
        logits = outputs
        if workload.objective.outputs == "probabilities":
            logits = as_logits(outputs)
        else:
            warn_of_probabilities(outputs)
        logits = one_per_class(logits)
        columns |= _classes(logits, _class_axis(logits, workload, info), info)
    _write(output, columns, outputs)
    log.info("Wrote %d predictions to %s", len(outputs), output)
    return outputs


def _read_new_inputs(path: str, data: RunData) -> tuple[Batches, list[str]]:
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


def _class_axis(logits: Tensor, workload: Workload, info: DataInfo) -> int:
    """A data source knows the number of classes. A data module's targets show their axis."""
    if workload.data.source is None:
        targets = tensors(workload.layout.split(workload.data.first_batch)[1])[0]
        return class_axis(logits, targets.shape[1:])
    fitting = [axis for axis in (-1, 1) if logits.shape[axis] == info.num_outputs]
    if len(fitting) == 1:
        return fitting[0]
    return class_axis(logits)


def _classes(logits: Tensor, axis: int, info: DataInfo) -> Columns:
    confidence, index = logits.float().softmax(axis).max(axis)
    labels = index.numpy()
    if info.class_names:
        # A model may have more outputs than the data has names.
        unnamed = range(len(info.class_names), int(index.max()) + 1)
        labels = np.array([*info.class_names, *map(str, unnamed)])[labels]
    return {"label": labels, "confidence": confidence.numpy()}


def _write(path: Path, columns: Columns, outputs: Tensor) -> None:
    with atomic_path(path) as partial:
        if path.suffix.lower() == ".npz":
            with partial.open("wb") as file:
                np.savez(file, **columns, outputs=outputs.numpy())
        elif "label" in columns:
            _write_csv(partial, columns)
        else:
            _write_csv(partial, {**columns, "output": outputs.numpy()})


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
