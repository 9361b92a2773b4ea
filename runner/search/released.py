"""Recognize a search of the first release, which has to arrive at the recipe that it did then."""

from runner.runs import digests

_RELEASED_DIGEST = "29d34d7f0360cbb2"


def are_released(candidates: object) -> bool:
    """Tell whether these are the first release's `optimization.candidates.size`."""
    return digests.of_value(candidates).startswith(_RELEASED_DIGEST)
