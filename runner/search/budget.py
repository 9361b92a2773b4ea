"""The limits that a search has to keep, and what to tell the user about them."""

import math
from statistics import NormalDist

import attrs

from runner.search.budget_search import Trial

# Two races of one file differ by a few percent, and the run's last race has to show the speed too.
RACE_MARGIN = 1.04
# However small the validation set, a recipe may spend the rest of the allowed drop.
_LARGEST_MARGIN = 0.75


@attrs.frozen(kw_only=True)
class Budget:
    """The limits in force; None where there is none."""

    max_drop: float | None
    max_bytes: int | None
    minimize: str
    min_speedup: float | None = None

    def __str__(self) -> str:
        limits = []
        if self.max_drop is not None:
            limits.append(f"a drop of {self.max_drop:.4g}")
        if self.max_bytes is not None:
            limits.append(f"{self.max_bytes} bytes")
        if self.min_speedup is not None:
            limits.append(f"a speed of {self.min_speedup:.4g}x")
        return " and ".join(limits)

    def breaches(
        self, drop: float, file_bytes: int, metric: str, speedup: float | None = None
    ) -> list[str]:
        """Describe each limit that a model with this drop, size and speed breaks."""
        found = []
        if self.max_drop is not None and not drop <= self.max_drop:
            found.append(f"validation {metric} is worse by {drop:.4g}, over {self.max_drop:.4g}")
        if self.max_bytes is not None and file_bytes > self.max_bytes:
            found.append(f"the file takes {file_bytes} bytes, over {self.max_bytes}")
        if self.min_speedup is not None:
            if speedup is None:
                found.append("there is no file whose speed counts")
            elif speedup < self.min_speedup:
                found.append(f"the speed is {speedup:.2f}x, under {self.min_speedup:.4g}x")
        return found

    def margin(self, noise: float | None, confidence: float) -> float:
        """Return how much of the drop to leave unspent, if its standard error is `noise`."""
        if self.max_drop is None or noise is None:
            return 0.0
        return min(NormalDist().inv_cdf(confidence) * noise, _LARGEST_MARGIN * self.max_drop)

    def confidence(self, drop: float, noise: float | None) -> float | None:
        """Return how sure it is that the drop on all data of this kind keeps the limit."""
        if self.max_drop is None or noise is None:
            return None
        if noise == 0:
            return float(drop <= self.max_drop)
        return NormalDist(drop, noise).cdf(self.max_drop)

    def noise_warnings(self, drop: float, noise: float | None, wanted: float) -> list[str]:
        """Warn if the drop's standard error is too large to tell that the limit holds.

        It is not, if the recipe has left the margin that the `wanted` confidence asks for.
        """
        assert self.max_drop is not None
        why = "its noise can't be told"
        if noise is not None:
            reached = self.confidence(drop, noise) or 0.0
            if 2 * noise <= self.max_drop or 0.5 < wanted <= reached:
                return []
            why = f"the drop is uncertain by {2 * noise:.2g}"
        return [
            f"The validation set is too small for a budget of {self.max_drop:.4g}: {why}. On new "
            "data the drop may be larger. Give it more samples, or raise optimization.max_drop."
        ]

    def why_unreachable(self, nearest: Trial, metric: str) -> str:
        """Explain that no recipe keeps the limits, and name the nearest ones that can be kept."""
        outcome = f"{nearest.bytes} bytes, with validation {metric} {nearest.val_score:.4f}"
        within = ""
        if self.max_drop is not None:
            if not nearest.drop <= self.max_drop:
                return (
                    f"optimization.max_drop: {self.max_drop:.4g} can't be met. Your own rules "
                    f"alone give {outcome}. Loosen them, or set the nearest budget that can be "
                    f"met: optimization.max_drop={nearest.drop}."
                )
            within = f" within a drop of {self.max_drop:.4g}"
        if self.min_speedup is not None:
            speedup = nearest.speedup or 0.0
            reachable = math.floor(100 * speedup / RACE_MARGIN) / 100
            advice = "No recipe is clearly faster than the float model."
            if reachable > 1:
                advice = (
                    f"The nearest budget that can be met is optimization.min_speedup={reachable}."
                )
            return (
                f"optimization.min_speedup: {self.min_speedup:.4g} can't be met. The fastest file"
                f"{within} is {speedup:.2f} times as fast as the float model, with validation "
                f"{metric} {nearest.val_score:.4f}. {advice}"
            )
        return (
            f"optimization.max_bytes: {self.max_bytes} can't be met. The smallest file{within} "
            f"takes {outcome}. The nearest budget that can be met is "
            f"optimization.max_bytes={nearest.bytes}."
        )
