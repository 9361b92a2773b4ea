"""Each objective's agreement and score, against its definition or another library."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from sklearn.neighbors import NearestNeighbors

from runner import registry
from runner.workload.logits import OutputFormat


def objective(kind, holds=None, axis=-1, labels=None):
    cls = registry.objectives.get(kind)
    return cls(OutputFormat(holds or ("logits" if cls.has_classes else "values"), axis), labels)


def agreement(judge, ours, theirs, counted=None):
    return judge.agreement([judge.keep(ours, counted)], [judge.keep(theirs, counted)])


def example(kind):
    if kind == "detection":
        return {"logits": 4 * torch.randn(30, 5, 4), "pred_boxes": torch.rand(30, 5, 4)}
    return {"logits": torch.randn(30, 5, 4)}


@pytest.mark.parametrize("kind", registry.objectives.names())
def test_every_objective_tells_the_same_outputs_from_others(kind):
    judge, same, other = objective(kind), example(kind), example(kind)
    found = agreement(judge, same, same)
    assert (found.mean, found.worst, len(found.terms)) == (1, 1, 30)
    changed = agreement(judge, other, same)
    assert 0 <= changed.worst <= changed.mean < 0.6
    assert agreement(judge, {k: v * torch.nan for k, v in same.items()}, same).mean < 0.6

    other["logits"].requires_grad_()
    judge.distance(other, same, None, 2.0).backward()
    assert other["logits"].grad.any()
    assert judge.distance(same, same, None, 2.0) == pytest.approx(0, abs=1e-6)
    assert all(len(column) == 30 for column in judge.columns(judge.prediction(same)).values())


def test_padding_does_not_count():
    before, after = torch.zeros(2, 1, 4, 3)
    after[0, 0, 2] = after[0, 3, 1] = 1
    counted = torch.tensor([[True, True, False, False]])
    assert agreement(objective("tokens"), after, before, counted).mean == 0.5


def test_a_classifiers_worst_case_is_a_class():
    before = torch.tensor([0.4, 0.3, 0.2, 0.6, 0.9])
    after = torch.tensor([0.1, 0.4, 0.1, 0.4, 0.7])
    found = agreement(objective("classification", "probabilities"), after, before)
    assert (found.mean, found.worst) == (0.8, 0.5)


def test_large_values_do_not_hide_a_ruined_small_channel_or_output():
    before = torch.randn(50, 2) * torch.tensor([1000.0, 1.0])
    after = before * torch.tensor([1.0, 0.7])
    assert agreement(objective("regression"), after, before).mean == pytest.approx(0.7)
    assert agreement(objective("regression"), (before, after), (before, before)).mean == 1
    found = agreement(objective("outputs"), (before, after), (before, before))
    assert found.mean == pytest.approx(0.7)


def test_neighbours_are_those_of_scikit_learn():
    before = torch.randn(700, 16)
    after = before + 0.2 * torch.randn_like(before)
    old, new = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(x).kneighbors()[1]
        for x in (before, after)
    )
    kept = [len({*a} & {*b}) / 10 for a, b in zip(old, new, strict=True)]
    found = agreement(objective("embedding"), after, before)
    assert (found.mean, found.worst) == pytest.approx((np.mean(kept), min(kept)), abs=1e-3)


def test_copies_of_a_sample_are_equally_good_neighbours():
    before = torch.randn(4, 16).repeat(30, 1)
    assert agreement(objective("embedding"), before + 1e-3 * torch.randn(120, 16), before).mean == 1


def test_iou_is_scikit_learns():
    logits, masks = torch.randn(6, 4, 5, 5), torch.randint(3, (6, 5, 5))
    logits[:, 3] = -9
    masks[0, 0] = -100
    judge, counted = objective("segmentation", axis=1), masks >= 0
    expected = jaccard_score(masks[counted], logits.argmax(1)[counted], average="macro")
    assert judge.score(judge.score_terms(logits, masks).sum(0)) == pytest.approx(expected)


def test_detections_match_by_box_and_class_once_each():
    def image(*rows):
        table = torch.tensor(rows).reshape(-1, 6)
        return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}

    cat, dog = (0, 0, 10, 10, 0.9, 0), (20, 20, 30, 30, 0.8, 1)
    before = [image(cat, dog), image(cat), image()]
    after = [
        image((1, 1, 11, 11, 0.7, 0), cat, (20, 20, 30, 30, 0.8, 0)),
        image((6, 6, 16, 16, 0.9, 0), (0, 0, 10, 10, 0.2, 0)),
        image(),
    ]
    judge = objective("detection", labels=("cat", "dog"))
    assert judge.recognizes(before)
    found = agreement(judge, after, before)
    assert found.terms.tolist() == [[2, 5], [0, 2], [0, 0]]
    answers = judge.columns(judge.prediction(before))["detections"]
    assert [[box["label"] for box in json.loads(text)] for text in answers] == [
        ["cat", "dog"],
        ["cat"],
        [],
    ]


@pytest.mark.parametrize(("kind", "axis"), [("tokens", -1), ("segmentation", 1)])
def test_one_logit_skips_ignored_positions_as_two_do(kind, axis):
    targets = torch.randint(2, (4, 6, 6))
    targets[:, :, 2:] = -100
    one = torch.randn(4, 6, 6)
    two = torch.stack([torch.zeros_like(one), one], dim=axis)
    one = one.unsqueeze(axis)
    judge = objective(kind, axis=axis)

    torch.testing.assert_close(judge.batch_means(one, targets), judge.batch_means(two, targets))
    assert torch.equal(judge.score_terms(one, targets), judge.score_terms(two, targets))
