"""Standard errors and bounds, against independent ones."""

from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from scipy import stats

from runner.pipeline.stages.scores import Scores
from runner.training.scorer import Evaluation
from runner.training.scoring import Score
from runner.workload.answers import Answers, compare, least_disagreement, paired_error
from runner.workload.logits import OutputFormat
from runner.workload.objective import ratio
from runner_plugins.objectives.classes import Classification

CLASSES = Classification(OutputFormat("logits", -1), None)


def with_changes(count, changed):
    """Two sets of `count` answers, of which `changed` differ."""
    logits = torch.tensor([[1.0, 0.0]]).repeat(count, 1)
    other = logits.clone()
    other[:changed] = torch.tensor([0.0, 1.0])
    pair = Answers(), Answers()
    for answers, outputs in zip(pair, (other, logits), strict=True):
        answers.add(outputs, CLASSES, None)
    return pair


@pytest.mark.parametrize(("count", "changed"), [(36, 1), (36, 9), (1000, 30)])
def test_the_least_disagreement_is_wilsons_bound(count, changed):
    expected = stats.binomtest(changed, count).proportion_ci(method="wilson").low
    agreement = compare(*with_changes(count, changed), CLASSES)
    assert least_disagreement(agreement) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("link", [lambda mean: mean, np.exp], ids=["mean", "perplexity"])
def test_the_error_of_sequences_agrees_with_a_bootstrap(link):
    random = np.random.default_rng(0)
    counts = random.integers(1, 30, 300)
    old = counts * random.normal(3, 1, 300)
    new = old + counts * random.normal(0.1, 0.5, 300)
    after, before = (Answers(terms=[torch.tensor(np.stack([s, counts], 1))]) for s in (new, old))
    draws = random.integers(300, size=(4000, 300))
    scores = [link(sums[draws].sum(1) / counts[draws].sum(1)) for sums in (new, old)]
    error = paired_error(after, before, lambda sums: torch.tensor(link(ratio(sums).numpy())))
    assert error == pytest.approx((scores[0] - scores[1]).std(), rel=0.05)


@pytest.mark.parametrize(
    ("changed", "score", "counts"), [(1, 35 / 36, True), (9, 27 / 36, False), (9, 1.1, True)]
)
def test_a_file_is_rejected_only_if_it_is_worse_beyond_chance(changed, score, counts):
    exported, packed = with_changes(36, changed)
    fields = dict.fromkeys(attrs.fields_dict(Scores))
    fields["scorer"] = SimpleNamespace(score=Score("accuracy", "max"), objective=CLASSES)
    fields["packed_test"] = Evaluation(1.0, packed)
    reason = Scores(**fields)._rejection(Evaluation(score, exported), tolerance=0.01)
    assert reason is None if counts else "0.750 on 36 samples" in reason
