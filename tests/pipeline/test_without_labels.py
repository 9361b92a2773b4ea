"""Runs whose only label is the float model, and the other objectives through the command."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from sklearn.neighbors import NearestNeighbors

import runner
from tests.command import TOY, make_project, run
from tests.project import toy

UNLABELLED = (*TOY, "data._target_=toy.Unlabelled", "weights=w.pt", "trainer.max_epochs=0")
TWO_BITS = ("optimization=int4_round", "optimization.global_config.quantize.bits=2")
X = toy.points(101, 2)[0]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return toy.network().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def home(tmp_path_factory, network):
    folder = make_project(tmp_path_factory.mktemp("unlabelled"))
    torch.save(network.state_dict(), folder / "w.pt")
    return folder


def packed_outputs(ended):
    return runner.load(ended.directory / "model.safetensors", toy.network()).eval()(X).detach()


def test_an_embedder_is_scored_by_its_neighbours(home, network):
    arguments = (*UNLABELLED, *TWO_BITS, "objective.kind=embedding", "exporter=onnx")
    ended = run(home, *arguments)
    old, new = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(x).kneighbors()[1]
        for x in (network(X), packed_outputs(ended))
    )
    kept = [len({*a} & {*b}) / 10 for a, b in zip(old, new, strict=True)]
    result = ended.result
    assert (result["metric"], result["baseline"]["score"]) == ("agreement", 1)
    for entry in (result["packed"], result["exports"]["onnx"]):
        assert entry["score"] == entry["agreement"] == pytest.approx(np.mean(kept), abs=0.02)
    assert result["packed"]["worst_agreement"] == pytest.approx(min(kept))
    assert f"min {min(kept):.2f}" in ended.output

    run(home, *arguments, "task=eval")
    again = json.loads((ended.directory / "eval.json").read_text())
    assert again["score"] == pytest.approx(result["packed"]["score"])
    run(home, *arguments, "task=predict")
    header = (ended.directory / "predictions.csv").read_text().splitlines()[0]
    assert header == "input,embedding_0,embedding_1,embedding_2"


def test_fine_tuning_wins_agreement_back(home, network):
    rounded = run(home, *UNLABELLED, *TWO_BITS)
    error = (packed_outputs(rounded) - network(X)).norm(dim=0) / network(X).norm(dim=0)
    assert rounded.result["objective"] == "outputs"
    assert rounded.result["packed"]["score"] == pytest.approx(1 - float(error.max()), abs=1e-5)

    pruned = (*UNLABELLED, "optimization=prune", "model._target_=toy.network")
    tuned = run(home, *pruned, "optimization.finetune.epochs=3")
    assert tuned.result["packed"]["score"] > run(home, *pruned).result["packed"]["score"]


def test_the_search_keeps_a_budget_of_agreement(home):
    few = "optimization.candidates.size=[{quantize:{bits:2}},{quantize:{bits:8}}]"
    result = run(home, *UNLABELLED, "optimization=auto", few, "optimization.max_drop=0.05").result
    assert result["search"]["met"] and 0.95 <= result["optimized"]["val_score"] < 1


def test_labelled_data_can_be_judged_by_agreement_with_the_trained_model(project):
    by_labels = run(project, *TOY, *TWO_BITS).result
    by_agreement = run(project, *TOY, *TWO_BITS, "objective.score=agreement").result
    assert by_agreement["packed"]["score"] == by_labels["packed"]["agreement"] < 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.max_epochs=1", "has no labels"),
        ("objective.score=accuracy", "needs labels"),
        ("objective.kind=embeding", 'Did you mean "embedding"'),
        ("objective.kind=detection", "pred_boxes"),
    ],
)
def test_what_needs_labels_or_other_outputs_is_refused(home, argument, message):
    output = run(home, *UNLABELLED, argument, code=2).output
    assert message in output and "Compressing" not in output


def test_segmentation_is_scored_by_iou(project):
    arguments = (*TOY, "model._target_=toy.per_pixel", "data._target_=toy.Masks")
    arguments += ("objective.kind=segmentation",)
    result = run(project, *arguments).result
    run(project, *arguments, "task=predict", "predict.output=p.npz")
    truth = torch.stack([mask for _, mask in toy.Masks().train_dataloader().dataset])
    masks = np.load(project / "p.npz")["mask"]
    expected = jaccard_score(truth.flatten(), masks.flatten(), average="macro")
    assert (result["metric"], result["packed"]["score"]) == ("iou", pytest.approx(expected))


def test_a_run_builds_the_model_at_most_four_times(home):
    arguments = ("optimization=int8", "exporter=onnx", "runtime.mode=cpu")
    run(home, *UNLABELLED, *arguments, "model._target_=toy.counted_network")
    assert len((home / "builds.txt").read_text().splitlines()) <= 4
