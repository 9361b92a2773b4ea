"""Models that find objects: a box, a class and a confidence for each."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from runner.plugin_api import Agreement, Kept, Objective, UserError

_CONFIDENT = 0.5
_SAME_BOX = 0.5  # intersection over union
# The columns of a detection: left, top, right, bottom, confidence, class.
_BOX = slice(0, 4)
_SCORE = 4
_CLASS = 5


class Detection(Objective):
    """Agreement is the share of both models' confident detections that match by box and class.

    It reads DETR's outputs, a mapping with `logits` (the last class is "no object") and
    `pred_boxes`, and torchvision's, a list of mappings with `boxes`, `scores` and `labels`.
    """

    has_classes = True

    @classmethod
    def recognizes(cls, outputs: Any) -> bool:
        return _has_queries(outputs) or _has_lists(outputs)

    def keep(self, outputs: Any, counted: Tensor | None) -> Kept:
        return [self.prediction(outputs).cpu()]

    def agreement(self, ours: list[Kept], theirs: list[Kept]) -> Agreement:
        matched = []
        counts = []
        for (our_batch,), (their_batch,) in zip(ours, theirs, strict=True):
            for our_image, their_image in zip(our_batch, their_batch, strict=True):
                found = _confident(our_image)
                expected = _confident(their_image)
                matched.append(2 * _count_matches(found, expected))
                counts.append(len(found) + len(expected))
        return Agreement.of_counts(torch.tensor(matched), torch.tensor(counts))

    def distance(
        self, outputs: Any, float_outputs: Any, counted: Tensor | None, temperature: float
    ) -> Tensor:
        """Hold each query to the float model's classes, and to its box where it sees an object."""
        if not _has_queries(outputs):
            raise UserError(
                "optimization.finetune: a detector is distilled query by query, so it must "
                "return logits and pred_boxes. Leave fine-tuning out."
            )
        ours = F.log_softmax(outputs["logits"].float() / temperature, -1)
        theirs = F.log_softmax(float_outputs["logits"].float() / temperature, -1)
        classes = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
        is_object = 1 - float_outputs["logits"].float().softmax(-1)[..., -1]
        boxes = (outputs["pred_boxes"] - float_outputs["pred_boxes"]).abs().sum(-1)
        loss: Tensor = (classes * temperature**2 + is_object * boxes).mean()
        return loss

    def prediction(self, outputs: Any) -> Tensor:
        """Return [images, detections, 6]. Unused rows are zeros, and so are never confident."""
        if _has_queries(outputs):
            scores, classes = outputs["logits"].float().softmax(-1)[..., :-1].max(-1)
            centres, sizes = outputs["pred_boxes"].float().chunk(2, dim=-1)
            parts = [
                centres - sizes / 2,
                centres + sizes / 2,
                scores[..., None],
                classes[..., None],
            ]
            return torch.cat(parts, dim=-1)
        if not _has_lists(outputs):
            raise UserError(
                "objective.kind=detection: the model must return a dict with logits and "
                "pred_boxes, or a list of dicts with boxes, scores and labels."
            )
        images = [
            torch.column_stack([image["boxes"], image["scores"], image["labels"]]).float()
            for image in outputs
        ]
        return pad_sequence(images, batch_first=True)

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        """List each image's confident detections as JSON."""
        images = [[self._describe(row) for row in _confident(image)] for image in predictions]
        return {"detections": np.array([json.dumps(found, ensure_ascii=False) for found in images])}

    def _describe(self, detection: Tensor) -> dict[str, Any]:
        number = int(detection[_CLASS])
        label: int | str = number
        if self.labels and number < len(self.labels):
            label = self.labels[number]
        return {
            "label": label,
            "confidence": round(float(detection[_SCORE]), 4),
            "box": [round(edge, 4) for edge in detection[_BOX].tolist()],
        }


def _has_queries(outputs: Any) -> bool:
    return isinstance(outputs, Mapping) and "logits" in outputs and "pred_boxes" in outputs


def _has_lists(outputs: Any) -> bool:
    if not isinstance(outputs, list | tuple) or not outputs:
        return False
    keys = ("boxes", "scores", "labels")
    return all(isinstance(image, Mapping) and all(k in image for k in keys) for image in outputs)


def _confident(detections: Tensor) -> Tensor:
    """Keep one image's confident detections, the most confident first."""
    kept = detections[detections[:, _SCORE] >= _CONFIDENT]
    return kept[kept[:, _SCORE].argsort(descending=True, stable=True)]


def _count_matches(found: Tensor, expected: Tensor) -> int:
    """Give each expected detection the free one of its class that overlaps it most."""
    if len(found) == 0:
        return 0
    overlaps = _intersection_over_union(expected[:, _BOX], found[:, _BOX])
    overlaps[expected[:, _CLASS, None] != found[:, _CLASS]] = 0
    matches = 0
    for row in overlaps:
        best = int(row.argmax())
        if row[best] >= _SAME_BOX:
            matches += 1
            overlaps[:, best] = 0
    return matches


def _intersection_over_union(first: Tensor, second: Tensor) -> Tensor:
    corners = torch.maximum(first[:, None, :2], second[:, :2])
    far_corners = torch.minimum(first[:, None, 2:], second[:, 2:])
    intersection = (far_corners - corners).clamp(min=0).prod(dim=-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(dim=-1) for boxes in (first, second)]
    union = areas[0][:, None] + areas[1] - intersection
    # Two equal boxes without an area are the same box.
    is_equal = (first[:, None] == second).all(dim=-1)
    return torch.where(is_equal, 1.0, (intersection / union).nan_to_num(0.0))
