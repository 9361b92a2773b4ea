"""Decide which runs can be compared, which differ only in their seed, and what sets them apart."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from runner.report.runs import Run
from runner.runs import fingerprint as fp

# What decides the meaning of a score or a speed. How samples are fed to training does not.
_COMPARISON_KEYS = (
    *("data.", "objective.metrics.", "objective.target", "trainer.limit_test_batches"),
    *("benchmark.batch_size", "benchmark.threads"),
)
_FEEDING_KEYS = ("data.batch_size", "data.augment")
_MOST_RECIPE_COLUMNS = 3
_MOST_COLUMNS = 40


def comparison_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Pick the settings that must be equal for two runs to be compared."""
    picked = {}
    for key in sorted(settings):
        if key.startswith(_COMPARISON_KEYS) and key not in _FEEDING_KEYS:
            picked[key] = settings[key]
    return picked


def group_comparable(runs: Iterable[Run]) -> list[list[Run]]:
    """Group the finished runs by their data, their metric and the way they were timed."""

    def basis(run: Run) -> object:
        assert run.result is not None
        metric = run.result.metric
        indirect = _indirect_keys(run.identity, metric)
        return metric, run.result.mode, comparison_keys(run.identity), indirect

    return _group_by([run for run in runs if run.result], basis)


def _indirect_keys(identity: fp.Identity, metric: str) -> dict[str, Any]:
    """Pick the settings that decide the data or the metric from outside their own keys."""
    model_brings_data = identity.get("data._target_", "") is None
    picked = {}
    for key, value in sorted(identity.items()):
        defines_metric = metric == "loss" and key.startswith("objective.loss.")
        names_a_file = key.startswith("model.") and "(content " in str(value)
        defines_data = model_brings_data and (key == "model._target_" or names_a_file)
        if defines_metric or defines_data:
            picked[key] = value
    return picked


def group_by_recipe(runs: Iterable[Run]) -> list[list[Run]]:
    """Group the runs that differ only in their seed."""

    def all_but_seed(run: Run) -> object:
        settings = sorted(fp.without(run.identity, ("seed",)).items())
        # Without run.json, nothing shows that two runs are alike.
        return run.settings.get("name"), settings or run.folder

    return _group_by(runs, all_but_seed)


def group_by_float_model(runs: Iterable[Run]) -> list[list[Run]]:
    """Group the runs by their training, and keep one run for each seed's float model."""

    def training_but_seed(run: Run) -> object:
        training = fp.of_training(run.identity)
        return sorted(fp.without(training, ("seed",)).items())

    groups = []
    for same_training in _group_by(runs, training_but_seed):
        by_seed = _group_by(same_training, lambda run: run.identity.get("seed"))
        groups.append([same_seed[0] for same_seed in by_seed])
    return groups


def _group_by(runs: Iterable[Run], key: Callable[[Run], object]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[repr(key(run))].append(run)
    return list(groups.values())


def differing_settings(runs: Iterable[Run]) -> list[str]:
    """List "optimization", which names the recipe, and then the keys in which the runs differ.

    The recipe's own keys are listed only if they are few and every run has them.
    """
    all_settings = [run.settings for run in runs if run.identity]
    runs_with_key: Counter[str] = Counter()
    values = defaultdict(set)
    for settings in all_settings:
        for key, value in settings.items():
            runs_with_key[key] += 1
            values[key].add(repr(value))

    recipe_keys = []
    other_keys = []
    for key, count in runs_with_key.most_common():
        is_the_same_everywhere = count == len(all_settings) and len(values[key]) == 1
        if is_the_same_everywhere or key == "optimization":
            continue
        if key.startswith("optimization."):
            recipe_keys.append(key)
        else:
            other_keys.append(key)

    all_have_them = all(runs_with_key[key] == len(all_settings) for key in recipe_keys)
    if len(recipe_keys) > _MOST_RECIPE_COLUMNS or not all_have_them:
        recipe_keys = []
    return ["optimization", *recipe_keys, *sorted(other_keys[:_MOST_COLUMNS])]
