"""Agreement and standard errors, against their definitions."""

from types import SimpleNamespace

import attrs
import numpy as np
import pytest
import torch
from scipy import stats

from runner.pipeline.stages.scores import Scores
from runner.training.scorer import Evaluation
from runner.training.scoring import Score
from runner.workload.answers import Answers, agreement, least_disagreement, paired_error
from runner.workload.logits import OutputFormat

CLASSES = OutputFormat("logits", -1)
VALUES = OutputFormat("values", -1)


def answers(outputs, form, counted=None):
    kept = Answers()
    kept.add(outputs, form, counted)
    return kept


def with_changes(count, changed):
    """Two sets of `count` answers, of which `changed` differ."""
    logits = torch.tensor([[1.0, 0.0]]).repeat(count, 1)
    other = logits.clone()
    other[:changed] = torch.tensor([0.0, 1.0])
    return answers(other, CLASSES), answers(logits, CLASSES)


def test_padding_does_not_count_as_agreement():
    before, after = torch.zeros(2, 1, 4, 3)
    after[0, 0, 2] = 1
    counted = torch.tensor([[True, True, False, False]])
    assert agreement(answers(after, CLASSES, counted), answers(before, CLASSES, counted)) == 0.5


def test_a_single_output_has_two_classes():
    form = OutputFormat("probabilities", -1)
    before, after = torch.tensor([[0.4, 0.6, 0.9], [0.1, 0.4, 0.7]])
    assert agreement(answers(after, form), answers(before, form)) == pytest.approx(2 / 3)


def test_large_values_do_not_hide_a_ruined_small_channel():
    before = torch.randn(50, 2) * torch.tensor([1000.0, 10.0])
    after = before * torch.tensor([1.0, 0.7])
    assert agreement(answers(after, VALUES), answers(before, VALUES)) == pytest.approx(0.7)
    assert agreement(answers(before, VALUES), answers(before, VALUES)) == 1
    assert agreement(answers(before * torch.nan, VALUES), answers(before, VALUES)) == 0


@pytest.mark.parametrize(("count", "changed"), [(36, 1), (36, 9), (1000, 30)])
def test_the_least_disagreement_is_wilsons_bound(count, changed):
    expected = stats.binomtest(changed, count).proportion_ci(method="wilson").low
    assert least_disagreement(*with_changes(count, changed)) == pytest.approx(expected, abs=1e-4)


def test_the_error_of_sequences_agrees_with_a_bootstrap():
    random = np.random.default_rng(0)
    counts = random.integers(1, 30, 300)
    changes = counts * random.normal(0.1, 0.5, 300)
    after = Answers(terms=[torch.tensor(np.stack([changes, counts], 1))])
    before = Answers(terms=[torch.tensor(np.stack([0.0 * counts, counts], 1))])
    draws = random.integers(300, size=(4000, 300))
    expected = (changes[draws].sum(1) / counts[draws].sum(1)).std()
    assert paired_error(after, before) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("changed", "score", "counts"), [(1, 35 / 36, True), (9, 27 / 36, False), (9, 1.1, True)]
)
def test_a_file_is_rejected_only_if_it_is_worse_beyond_chance(changed, score, counts):
    exported, packed = with_changes(36, changed)
    fields = dict.fromkeys(attrs.fields_dict(Scores))
    fields["scorer"] = SimpleNamespace(score=Score("accuracy", "max"))
    fields["packed_test"] = Evaluation(1.0, packed)
    reason = Scores(**fields)._rejection(Evaluation(score, exported), tolerance=0.01)
    assert reason is None if counts else "0.750 on 36 samples" in reason
