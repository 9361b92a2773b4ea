"""Batches for scoring."""

import itertools

import torch

from runner.data.batches import of_dataset, of_loader


class Sentences(list):
    def lengths_for_batching(self):
        return torch.tensor(self)


def test_regrouping_by_length_keeps_the_scored_samples_and_saves_padding():
    lengths = Sentences(torch.randperm(43).tolist())
    plain = of_dataset(lengths, 4, 0, 0, shuffle=False)
    regrouped = [batch.tolist() for batch in plain.by_length(6)]
    assert sorted(length for batch in regrouped[:6] for length in batch) == sorted(lengths[:24])
    assert [length for batch in regrouped[6:] for length in batch] == lengths[24:]
    assert sorted(map(max, regrouped[:6])) == sorted(lengths[:24])[3::4]
    assert regrouped == [batch.tolist() for batch in plain.by_length(6)]


def test_the_texts_are_sorted_once_for_each_number_of_batches():
    plain = of_dataset(Sentences(range(20)), 4, 0, 0, shuffle=False)
    assert plain.by_length(3) is plain.by_length(3)
    assert plain.by_length(3) is not plain.by_length(4)


def test_a_limit_ends_the_count_of_an_endless_stream():
    stream = itertools.count()
    assert of_loader(stream, 0).count_up_to(3) == 3
    assert next(stream) == 3
    assert of_loader(iter("ab"), 0).count_up_to(3) == of_loader("ab", 0).count_up_to(3) == 2
