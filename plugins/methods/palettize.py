"""Palettization: each weight is an index into a small table, found by k-means."""

from collections.abc import Iterator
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
    """One table of `2**bits` values for the tensor, or for every `channels_per_table` outputs."""

    bits: Annotated[int, Range(1, 8)] = 4
    channels_per_table: Positive | None = None
    channel_scale: bool = False
    int8_table: bool = False
    algorithm: Literal["kmeans", "weighted_kmeans", "dkm"] = "kmeans"
    begin: Annotated[float, Range(0, 1)] = 0.0
    temperature: Annotated[float, Range(above=0)] = 1.0

    def needs(self) -> set[Need]:
        return {"sensitivity"} if self.algorithm == "weighted_kmeans" else set()

    def active(self, progress: float) -> bool:
        return progress >= self.begin

    def side_bytes(self, layer: Layer) -> int:
        tables = self._tables(layer)
        scales = layer.rows if self.channel_scale or (self.int8_table and tables > 1) else 0
        return (tables << self.bits) * (1 if self.int8_table else 2) + 2 * scales

    def allocate(self, layer: Layer) -> dict[str, Tensor]:
        state = {"table": torch.zeros(self._tables(layer), 2**self.bits)}
        if self.channel_scale:
            state["scale"] = torch.ones(layer.rows, 1)
        if self.algorithm == "weighted_kmeans":
            state["importance"] = torch.ones(layer.rows, layer.columns)
        return state

    def fit(self, matrix: Tensor, state: State, evidence: CalibrationStats) -> Tensor:
        if self.channel_scale:
            largest = matrix.abs().amax(dim=1, keepdim=True)
            state["scale"].copy_(round_to_fp16(largest.masked_fill(largest == 0, 1.0)))
        if self.algorithm == "weighted_kmeans" and evidence.sensitivity is not None:
            # SqueezeLLM (Kim et al., 2023). The floor is for weights that calibration never used.
            relative = evidence.sensitivity / evidence.sensitivity.mean()
            state["importance"].copy_(relative.nan_to_num(0, 0, 0) + 0.01)
        tables = [kmeans(*part, 2**self.bits) for part in self._parts(matrix, state)]
        state["table"].copy_(torch.cat(tables))
        return matrix

    def update(self, matrix: Tensor, state: State) -> None:
        """One step of Lloyd's algorithm, so that the table follows the weights."""
        if not self.active(state.progress):
            return
        values, weights = self._by_table(matrix, state)
        table = state["table"].float()
        codes = torch.searchsorted((table[:, 1:] + table[:, :-1]) / 2, values.contiguous())
        mass = torch.zeros_like(table).scatter_add_(1, codes, weights)
        means = torch.zeros_like(table).scatter_add_(1, codes, weights * values) / mass
        state["table"].copy_(torch.where(mass > 0, means, table).sort(dim=1).values)

    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        table = state["table"].float()
        scale = state["scale"].float() if self.channel_scale else None
        rows = self._table_rows(state.layer)
        largest = table.abs().amax(dim=1, keepdim=True)
        if self.int8_table:
            step = largest / 127
            step = step.masked_fill(step == 0, 1.0)
            table = (table / step).round().to(torch.int8)
            if len(step) > 1:
                step = step.repeat_interleave(rows, dim=0)[: len(matrix)]
            scale = round_to_fp16(step if scale is None else step * scale)
        grid = PackedWeight(
            shape=tuple(matrix.shape),
            bits=self.bits,
            table=table if self.int8_table else round_to_fp16(table, floor=largest / 32),
            table_rows=rows if len(table) > 1 else None,
            scale=scale,
        )
        return grid.nearest(matrix)

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        hard = self.encode(matrix.detach(), state).matrix()
        return straight_through(
            self._soft(matrix, state) if self.algorithm == "dkm" else matrix, hard
        )

    def _soft(self, matrix: Tensor, state: State) -> Tensor:
        """Differentiable k-means (Cho et al., 2022): a soft assignment and the means it gives.

        Only its gradient is used, so the weight that trains is the weight that is stored.
        """
        values, weights = self._by_table(matrix, state)
        table = state["table"].float()
        distances = (values[:, :, None] - table[:, None]).square()
        # In units of the mean squared error, so that one temperature suits all layers and widths.
        error = (distances.detach().amin(dim=2) * weights).sum(dim=1) / weights.sum(dim=1)
        width = 12 * self.temperature * error.nan_to_num().clamp(min=1e-20)
        attention = (distances / -width[:, None, None]).softmax(dim=2)
        share = attention * weights[:, :, None]
        means = (values[:, None] @ share) / clip(share.sum(dim=1, keepdim=True), 1e-12)
        soft = (attention @ means.mT).view(-1, matrix.shape[1])[: len(matrix)]
        return soft * state["scale"] if self.channel_scale else soft

    def _table_rows(self, layer: Layer) -> int:
        return min(self.channels_per_table or layer.rows, layer.rows)

    def _tables(self, layer: Layer) -> int:
        return -(-layer.rows // self._table_rows(layer))

    def _by_table(self, matrix: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """What each table has to fit, and how much each value counts: [tables, values]."""
        weights = matrix.new_ones(()) if state.mask is None else state.mask.float()
        if self.channel_scale:
            scale = state["scale"].float()
            matrix, weights = matrix / scale, weights * (scale / scale.max()).square()
        if self.algorithm == "weighted_kmeans":
            weights = weights * state["importance"]
        weights = weights.expand_as(matrix)
        if missing := -len(matrix) % self._table_rows(state.layer):
            matrix, weights = (functional.pad(t, (0, 0, 0, missing)) for t in (matrix, weights))
        tables = self._tables(state.layer)
        return matrix.reshape(tables, -1), weights.reshape(tables, -1)

    def _parts(self, matrix: Tensor, state: State) -> Iterator[tuple[Tensor, Tensor]]:
        values, weights = self._by_table(matrix, state)
        count = max(1, _VALUES_AT_ONCE // max(values.shape[1], 256 * 2**self.bits))
        return zip(values.split(count), weights.split(count), strict=True)
