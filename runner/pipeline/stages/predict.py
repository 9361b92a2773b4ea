"""Answers for the test split or for new inputs, as CSV or npz."""

import csv
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.console.text import escape_csv_cell
from runner.data import batches
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.pipeline.context import Context
from runner.system.atomic import atomic_path
from runner.training.supervised import Predictor
from runner.workload.logits import as_logits, class_axis, one_per_class, warn_of_probabilities

log = logging.getLogger(__name__)


def predict(context: Context) -> Tensor:
    """Write the answers, and return the model's outputs; for a language model, its next tokens."""
    options, workload = context.settings.predict, context.workload
    output = Path(options.output or context.run.path / "predictions.csv")
    if output.suffix.lower() not in (".csv", ".npz"):
        raise UserError(f'predict.output: "{output}" must end in .csv or .npz.')
    read = {"predict.input": options.input, "data.path": context.settings.data.get("path")}
    for key, path in read.items():
        if options.output and path and output.resolve().is_relative_to(Path(path).resolve()):
            raise UserError(f'predict.output: "{output}" would change {key}. Choose another place.')
    model = context.model_in_use()[0]
    workload.require_forward("predicting")
    info = _info(context)
    names = None
    if options.input is None:
        loader = workload.data.test
    elif workload.source is None or info is None:
        raise UserError("predict.input: a LightningDataModule can't read new files. Leave it out.")
    elif not Path(options.input).exists():
        raise UserError(f'predict.input: "{options.input}" does not exist. Check the path.')
    else:
        source, new = workload.source, workload.source.read_inputs(Path(options.input), info)
        loader = batches.of_dataset(
            new.samples, source.batch_size, source.num_workers, 0, shuffle=False
        )
        names = new.names
    kind = info.kind if info else None
    predictor = Predictor(model, workload, tokens=kind == "language_model")
    parts: Any = context.trainers.for_scoring().predict(predictor, loader)
    outputs = torch.cat(parts)

    columns: dict[str, Any] = {"input": np.array(names or range(len(outputs)))}
    if info and kind == "classification":
        if context.settings.objective.outputs == "probabilities":
            columns |= _classes(as_logits(outputs), info)
        else:
            warn_of_probabilities(outputs)
            columns |= _classes(outputs, info)
    with atomic_path(output) as partial:
        if output.suffix.lower() == ".npz":
            with partial.open("wb") as file:
                np.savez(file, **columns, outputs=outputs.numpy())
        else:
            _write_csv(
                partial, columns if "label" in columns else {**columns, "output": outputs.numpy()}
            )
    log.info("Wrote %d predictions to %s", len(outputs), output)
    return outputs


def _info(context: Context) -> DataInfo | None:
    """None for batches that only the user's LightningModule understands."""
    try:
        return context.workload.info
    except UserError:
        if context.workload.source is not None:
            raise
        return None


def _classes(logits: Tensor, info: DataInfo) -> dict[str, Any]:
    logits = one_per_class(logits)
    confidence, index = logits.float().softmax(class_axis(logits)).max(class_axis(logits))
    label = index.numpy()
    if names := info.class_names:
        label = np.array([*names, *map(str, range(len(names), int(index.max()) + 1))])[label]
    return {"label": label, "confidence": confidence.numpy()}


def _write_csv(path: Path, columns: dict[str, Any]) -> None:
    """A value with several numbers for each sample becomes the columns name_0, name_1, ..."""
    tables = {name: values.reshape(len(values), -1) for name, values in columns.items()}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            name if table.shape[1] == 1 else f"{name}_{index}"
            for name, table in tables.items()
            for index in range(table.shape[1])
        )
        for row in zip(*tables.values(), strict=True):
            writer.writerow(escape_csv_cell(str(cell)) for cells in row for cell in cells)
