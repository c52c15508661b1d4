"""How sure a difference in mAP is, given that both the seeds and the validation images could have been others.

A seed's paired difference is the true one plus three independent errors: that of the seed, that of the images, and
that of this seed on these images. The spread between seeds holds the first and the third. The bootstrap holds the
second and the third, and tells them apart: the second moves all seeds together. Draws come here already multiplied by
`resampling.inflation_factor`.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:  # `compare --help` imports this module, so NumPy and SciPy are imported late
    import numpy as np
    from numpy.typing import NDArray

Verdict = Literal["baseline", "better", "worse", "equivalent", "undecided", "diverged"]
Interval = tuple[float, float]

ERROR_RATE = 0.05
KURTOSIS_FACTOR = 2  # a few images move mAP most, so N of them fix a variance only as well as N / 2 normal ones
MOST_SEEDS = 100  # that advice will ask for
MOST_IMAGES = 100_000


@dataclass(frozen=True)
class SampleSize:
    """The seeds and images that would settle a comparison, if the difference and its variances stay as measured."""

    seeds: int | None  # None where fixed results are compared
    images: int


@dataclass(frozen=True)
class Difference:
    """A mean paired difference in mAP, and the variances that make it uncertain."""

    delta: float
    seeds: int | None  # None where fixed results are compared, over images alone
    images: int
    draws: int
    seed_variance: float  # of one seed's difference on these images
    interaction_variance: float  # the part of `seed_variance` that more images would shrink
    image_variance: float  # of the difference that all seeds share, from one set of images to another

    @classmethod
    def over_seeds_and_images(cls, deltas: "NDArray[np.float64]", draws: "NDArray[np.float64]", images: int) -> Self:
        """Estimate it from S >= 2 seeds' differences on the validation set [S], and on B sets drawn from it [S, B]."""
        import numpy as np

        seeds, covariance = len(deltas), np.cov(draws)
        shared = (covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
        seed_variance = float(deltas.var(ddof=1))
        interaction = float(np.clip(covariance.trace() / seeds - shared, 0, seed_variance))
        return cls(
            float(deltas.mean()), seeds, images, draws.shape[1], seed_variance, interaction, max(float(shared), 0.0)
        )

    @classmethod
    def over_images(cls, delta: float, draws: "NDArray[np.float64]", images: int) -> Self:
        """Estimate it from two fixed results' difference on the validation set, and on B sets drawn from it [B]."""
        return cls(delta, None, images, len(draws), 0.0, 0.0, float(draws.var(ddof=1)))

    def interval(self, comparisons: int = 1) -> Interval:
        """Return the confidence interval, with Bonferroni's correction for `comparisons` (Dunn 1961).

        Each variance has its own t quantile, as in Banerjee (1961), On Confidence Interval for Two-Means Problem.
        """
        from scipy.special import stdtrit

        level = 1 - ERROR_RATE / comparisons / 2
        freedom = 1 / (KURTOSIS_FACTOR / (self.images - 1) + 1 / (self.draws - 1))  # of the bootstrap's variance
        square = stdtrit(freedom, level) ** 2 * self.image_variance
        if self.seeds is not None:
            square += stdtrit(self.seeds - 1, level) ** 2 * self.seed_variance / self.seeds
        return self.delta - math.sqrt(square), self.delta + math.sqrt(square)

    def verdict(self, margin: float, comparisons: int = 1) -> Verdict:
        low, high = self.interval(comparisons)
        if low > 0:
            return "better"
        if high < 0:
            return "worse"
        return "equivalent" if -margin <= low and high <= margin else "undecided"

    def projected(self, plan: SampleSize) -> Self:
        """The same difference, as it would be known with the plan's seeds and images."""
        shrink = self.images / plan.images
        return replace(
            self,
            seeds=plan.seeds,
            images=plan.images,
            seed_variance=self.seed_variance - self.interaction_variance * (1 - shrink),
            interaction_variance=self.interaction_variance * shrink,
            image_variance=self.image_variance * shrink,
        )

    def plans(self, margin: float, comparisons: int = 1) -> tuple[SampleSize, ...]:
        """Return the least sizes that give a verdict: by seeds alone, by images alone, or failing those by both."""

        def least(plan: Callable[[int], SampleSize], counts: range) -> list[SampleSize]:
            def settles(count: int) -> bool:
                return self.projected(plan(count)).verdict(margin, comparisons) != "undecided"

            first = bisect_left(counts, True, key=settles)
            return [plan(count) for count in counts[first : first + 1]]

        seeds, images = self.seeds, self.images
        by_images = least(lambda count: SampleSize(seeds, count), range(images + 1, MOST_IMAGES + 1))
        if seeds is None:
            return tuple(by_images)
        more_seeds = range(seeds + 1, MOST_SEEDS + 1)
        by_seeds = least(lambda count: SampleSize(count, images), more_seeds)
        by_both = least(lambda count: SampleSize(count, math.ceil(images * count / seeds)), more_seeds)
        return tuple(by_seeds + by_images or by_both)


def advice(difference: Difference, plans: tuple[SampleSize, ...]) -> str:
    """Say in a sentence which sample sizes would settle an undecided difference."""
    if not plans:
        return "The difference is too small for its noise: no practical study would settle it. Try a wider margin."
    ways = []
    for plan in plans:
        needs = ("seeds", plan.seeds, difference.seeds), ("validation images", plan.images, difference.images)
        ways.append(
            " and ".join(
                f"{_round_up(total):,} {what} (now {now:,})" for what, total, now in needs if total and total != now
            )
        )
    return f"About {' or '.join(ways)} would settle it."


def _round_up(count: int) -> int:
    """Round a count up to two significant digits."""
    step = 10 ** max(len(str(count)) - 2, 0)
    return math.ceil(count / step) * step
