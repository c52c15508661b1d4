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
from typing import TYPE_CHECKING, Any, Literal, Self

if TYPE_CHECKING:  # `compare --help` imports this module, so NumPy and SciPy are imported late
    import numpy as np
    from numpy.typing import NDArray

Verdict = Literal["baseline", "better", "worse", "equivalent", "undecided", "diverged"]
Interval = tuple[float, float]

ERROR_RATE = 0.05
EARLY_ERROR, LAST_ERROR = 0.002, 0.04  # of each look while a budget lasts, and of the look when it is spent
PAIRING_TEST = 0.01  # the chance of finding an effect of the seeds where there is none
MOST_SHARING = 4  # arms that count towards a shared variance's degrees of freedom, as they need not be equally noisy
KURTOSIS_FACTOR = 2  # a few images move mAP most, so N of them fix a variance only as well as N / 2 normal ones
MOST_SEEDS = 100  # that advice will ask for
MOST_IMAGES = 100_000


@dataclass(frozen=True)
class SampleSize:
    """The seeds and images that would settle a comparison, if the difference and its variances stay as measured."""

    seeds: int | None  # None where fixed results are compared
    images: int


@dataclass(frozen=True)
class Family:
    """Comparisons with the same arm, and the chance that any of their intervals misses."""

    comparisons: int = 1
    error: float = ERROR_RATE


ALONE = Family()


def error_rates(budgets: int) -> tuple[float, float]:
    """Return the error rates of an early look and of the last one, in a study that has had so many budgets.

    Early looks ask for much, so that the last keeps nearly all of the 5% (Haybittle 1971). Each further budget brings
    another last look, which gets a quarter of what the one before it had.
    """
    if not budgets:
        return ERROR_RATE, ERROR_RATE
    return EARLY_ERROR, max(LAST_ERROR / 4 ** (budgets - 1), EARLY_ERROR)


def is_settled(low: Any, high: Any, margin: float) -> Any:
    """Tell whether an interval gives a verdict, and also says whether the arm loses more than the margin."""
    return (high < -margin) | (low > 0) | ((low >= -margin) & (high <= margin))


def seed_noise(scores: "NDArray[np.float64]") -> tuple["NDArray[np.float64]", "NDArray[np.float64]"]:
    """Return the variance of one seed's difference between the first two arms, and its degrees of freedom for a seed.

    `scores` [..., K, S] holds K arms' runs. The two arms' own variance is averaged with that of all arms where that is
    larger. If an F test finds that runs of one seed are alike, the seed's effect is taken out, which costs one arm's
    degrees of freedom. Those of the average are Satterthwaite's (1946).
    """
    import numpy as np
    from scipy.special import fdtri

    arms, seeds = scores.shape[-2:]
    variances, by_seed = scores.var(-1, ddof=1), arms * scores.mean(-2).var(-1, ddof=1)
    residual = (variances.sum(-1) - by_seed) / (arms - 1)
    paired = by_seed > residual * fdtri(seeds - 1, (arms - 1) * (seeds - 1), 1 - PAIRING_TEST)
    differences = (scores[..., 0, :] - scores[..., 1, :]).var(-1, ddof=1)
    own = np.where(paired, differences, variances[..., :2].sum(-1))
    shared = 2 * np.where(paired, residual, variances.mean(-1))
    variance = np.where(differences > 0, np.maximum(own, (own + shared) / 2), 0)  # arms that compute the same have none
    return variance, 4 / (1 / (2 - paired) + 3 / (min(arms, MOST_SHARING) - paired))


@dataclass(frozen=True)
class Difference:
    """A mean difference between two arms, and the variances that make it uncertain."""

    delta: float
    seeds: int | None  # None where fixed results are compared, over images alone
    images: int
    draws: int
    seed_variance: float  # of one seed's difference on these images
    interaction_variance: float  # the part of `seed_variance` that more images would shrink
    image_variance: float  # of the difference that all seeds share, from one set of images to another
    freedom_per_seed: float = 1  # the degrees of freedom that each seed after the first gives `seed_variance`

    @classmethod
    def over_seeds_and_images(cls, scores: "NDArray[np.float64]", draws: "NDArray[np.float64]", images: int) -> Self:
        """Estimate it from all arms' `scores` [K, S >= 2], and the first two's differences on B drawn sets [S, B]."""
        import numpy as np

        seeds, covariance = len(draws), np.cov(draws)
        shared = float(covariance.sum() - covariance.trace()) / (seeds * (seeds - 1))
        variance, freedom = map(float, seed_noise(scores))
        interaction = float(np.clip(covariance.trace() / seeds - shared, 0, variance))
        delta = float(np.mean(scores[0] - scores[1]))
        return cls(delta, seeds, images, draws.shape[1], variance, interaction, max(shared, 0.0), freedom)

    @classmethod
    def over_images(cls, delta: float, draws: "NDArray[np.float64]", images: int) -> Self:
        """Estimate it from two fixed results' difference on the validation set, and on B sets drawn from it [B]."""
        return cls(delta, None, images, len(draws), 0.0, 0.0, float(draws.var(ddof=1)))

    def reach(self, family: Family = ALONE, sides: int = 2) -> float:
        """Return how far the true difference may lie from `delta`: either way, or with one side, in a given direction.

        Each variance has its own quantile, as in Banerjee (1961), On Confidence Interval for Two-Means Problem.
        """
        from detlab.ablation.quantiles import bonferroni, dunnett

        level = family.comparisons, family.error, sides
        freedom = 1 / (KURTOSIS_FACTOR / (self.images - 1) + 1 / (self.draws - 1))  # of the bootstrap's variance
        square = bonferroni(freedom, *level) ** 2 * self.image_variance
        if self.seeds is not None:
            square += dunnett(self.freedom_per_seed * (self.seeds - 1), *level) ** 2 * self.seed_variance / self.seeds
        return math.sqrt(square)

    def interval(self, family: Family = ALONE) -> Interval:
        reach = self.reach(family)
        return self.delta - reach, self.delta + reach

    def verdict(self, margin: float, family: Family = ALONE) -> Verdict:
        low, high = self.interval(family)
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

    def plans(self, margin: float, family: Family = ALONE) -> tuple[SampleSize, ...]:
        """Return the least sizes that give a verdict: by seeds alone, by images alone, or failing those by both."""

        def least(plan: Callable[[int], SampleSize], counts: range) -> list[SampleSize]:
            def settles(count: int) -> bool:
                return self.projected(plan(count)).verdict(margin, family) != "undecided"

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
