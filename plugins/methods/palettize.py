"""Palettization: each weight is an index into a small table, found by k-means."""

import math
from typing import Annotated, Literal

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import (
    CalibrationStats,
    Codec,
    Layer,
    Need,
    PackedWeight,
    Positive,
    Range,
    State,
    clip,
    round_to_fp16,
    straight_through,
)

from .kmeans import kmeans

_VALUES_AT_ONCE = 2**21


@attrs.frozen(kw_only=True)
class Palettize(Codec):
    """Fit a table of `2**bits` values to the tensor, or to every `channels_per_table` outputs."""

    bits: Annotated[int, Range(1, 8)] = 4
    channels_per_table: Positive | None = None
    channel_scale: bool = False
    int8_table: bool = False
    algorithm: Literal["kmeans", "weighted_kmeans", "dkm"] = "kmeans"
    begin: Annotated[float, Range(0, 1)] = 0.0
    temperature: Annotated[float, Range(above=0)] = 1.0

    def needs(self) -> set[Need]:
        if self.algorithm == "weighted_kmeans":
            return {"sensitivity"}
        return set()

    def active(self, progress: float) -> bool:
        return progress >= self.begin

    def side_bytes(self, layer: Layer) -> int:
        tables = self._table_count(layer)
        entry_bytes = 1 if self.int8_table else 2
        size: int = tables * 2**self.bits * entry_bytes
        has_row_scales = self.channel_scale or (self.int8_table and tables > 1)
        if has_row_scales:
            size += 2 * layer.rows
        return size

    def allocate(self, layer: Layer) -> dict[str, Tensor]:
        state = {"table": torch.zeros(self._table_count(layer), 2**self.bits)}
        if self.channel_scale:
            state["scale"] = torch.ones(layer.rows, 1)
        if self.algorithm == "weighted_kmeans":
            state["importance"] = torch.ones(layer.rows, layer.columns)
        return state

    def fit(self, matrix: Tensor, state: State, evidence: CalibrationStats) -> Tensor:
        if self.channel_scale:
            largest = matrix.abs().amax(dim=1, keepdim=True)
            scale = largest.masked_fill(largest == 0, 1.0)
            state["scale"].copy_(round_to_fp16(scale))
        if self.algorithm == "weighted_kmeans" and evidence.sensitivity is not None:
            # SqueezeLLM (Kim et al., 2023). The floor is for weights that calibration never used.
            relative = evidence.sensitivity / evidence.sensitivity.mean()
            state["importance"].copy_(relative.nan_to_num(0, 0, 0) + 0.01)
        state["table"].copy_(self._fit_tables(matrix, state))
        return matrix

    def update(self, matrix: Tensor, state: State) -> None:
        """Take one step of Lloyd's algorithm, so that the table follows the weights."""
        if not self.active(state.progress):
            return
        values, importance = self._group_by_table(matrix, state)
        table = state["table"].float()
        midpoints = (table[:, 1:] + table[:, :-1]) / 2
        codes = torch.searchsorted(midpoints, values.contiguous())
        mass = torch.zeros_like(table).scatter_add_(1, codes, importance)
        totals = torch.zeros_like(table).scatter_add_(1, codes, importance * values)
        # An entry that no weight is nearest to stays where it is.
        table = torch.where(mass > 0, totals / mass, table)
        state["table"].copy_(table.sort(dim=1).values)

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        table, scale = self._stored_table(state, len(matrix))
        table_rows = None
        if len(table) > 1:
            table_rows = self._rows_per_table(state.layer)
        palette = PackedWeight(
            shape=tuple(matrix.shape),
            bits=self.bits,
            table=table,
            table_rows=table_rows,
            scale=scale,
        )
        return palette.nearest(matrix)

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        hard = self.encode(matrix.detach(), state).matrix()
        if self.algorithm == "dkm":
            return straight_through(self._soft_assignment(matrix, state), hard)
        return straight_through(matrix, hard)

    def _fit_tables(self, matrix: Tensor, state: State) -> Tensor:
        """Return [tables, 2**bits] from k-means, run on a few tables at a time to bound memory."""
        values, importance = self._group_by_table(matrix, state)
        entries = 2**self.bits
        values_per_table = max(values.shape[1], 256 * entries)
        tables_at_once = max(1, _VALUES_AT_ONCE // values_per_table)
        chunks = zip(values.split(tables_at_once), importance.split(tables_at_once), strict=True)
        tables = [kmeans(chunk, chunk_importance, entries) for chunk, chunk_importance in chunks]
        return torch.cat(tables)

    def _stored_table(self, state: State, rows: int) -> tuple[Tensor, Tensor | None]:
        """Round the tables to float16 or int8, and return them with the scale that they need."""
        table = state["table"].float()
        channel_scale = None
        if self.channel_scale:
            channel_scale = state["scale"].float()
        largest = table.abs().amax(dim=1, keepdim=True)
        if not self.int8_table:
            return round_to_fp16(table, floor=largest / 32), channel_scale

        scale = largest / 127
        scale = scale.masked_fill(scale == 0, 1.0)
        table = (table / scale).round().to(torch.int8)
        if len(table) > 1:
            # A packed weight has a scale for each row, not for each table.
            scale = scale.repeat_interleave(self._rows_per_table(state.layer), dim=0)[:rows]
        if channel_scale is not None:
            scale = scale * channel_scale
        return table, round_to_fp16(scale)

    def _soft_assignment(self, matrix: Tensor, state: State) -> Tensor:
        """Rebuild `matrix` from a soft assignment to the table, and from the means that it gives.

        This is differentiable k-means (Cho et al., 2022). Only its gradient is used, so the
        weight that trains is the weight that is stored.
        """
        rows, columns = matrix.shape
        values, importance = self._group_by_table(matrix, state)
        table = state["table"].float()
        distances = (values[:, :, None] - table[:, None]).square()  # [tables, values, entries]

        # In units of the mean squared error, so that one temperature suits all layers and widths.
        nearest = distances.detach().amin(dim=2)
        mean_error = (nearest * importance).sum(dim=1) / importance.sum(dim=1)
        temperature = 12 * self.temperature * mean_error.nan_to_num().clamp(min=1e-20)
        attention = (distances / -temperature[:, None, None]).softmax(dim=2)

        weighted = attention * importance[:, :, None]
        totals = values[:, None] @ weighted
        means = totals / clip(weighted.sum(dim=1, keepdim=True), 1e-12)
        soft = (attention @ means.mT).view(-1, columns)[:rows]
        if self.channel_scale:
            return soft * state["scale"]
        return soft

    def _rows_per_table(self, layer: Layer) -> int:
        if self.channels_per_table is None:
            return layer.rows
        return min(self.channels_per_table, layer.rows)

    def _table_count(self, layer: Layer) -> int:
        return math.ceil(layer.rows / self._rows_per_table(layer))

    def _group_by_table(self, matrix: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """Return the values that each table has to fit, and how much each counts.

        Both are [tables, values]. Pruned weights and the padding of the last table count 0.
        """
        importance = matrix.new_ones(())
        if state.mask is not None:
            importance = state.mask.float()
        if self.channel_scale:
            scale = state["scale"].float()
            matrix = matrix / scale
            importance = importance * (scale / scale.max()).square()
        if self.algorithm == "weighted_kmeans":
            importance = importance * state["importance"]
        importance = importance.expand_as(matrix)

        missing_rows = -len(matrix) % self._rows_per_table(state.layer)
        if missing_rows:
            matrix = functional.pad(matrix, (0, 0, 0, missing_rows))
            importance = functional.pad(importance, (0, 0, 0, missing_rows))
        tables = self._table_count(state.layer)
        return matrix.reshape(tables, -1), importance.reshape(tables, -1)
