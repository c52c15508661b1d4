"""Simulate studies whose true difference is known, and count how often the interval and the verdict are right.

    python benchmarks/interval_coverage.py [--studies 5000] [--detector-studies 200]
    python benchmarks/interval_coverage.py --runs runs/acts/runs/silu/seed*    # nine or more that differ only in seed

The first table has several arms and noise from seeds alone, and the second adds a budget's looks. The third has two
arms, and noise from images too. Its additive worlds score a run by a mean over images, and its detector worlds make
boxes, and scores and resamples them as `detlab compare` does.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from detlab.ablation.comparison import MARGIN
from detlab.ablation.quantiles import bonferroni, dunnett
from detlab.ablation.resampling import inflation_factor, resample
from detlab.ablation.samples import Resampler
from detlab.ablation.statistics import ERROR_RATE, Difference, error_rates, is_settled, seed_noise
from detlab.ablation.verdicts import compare_arms
from detlab.evaluation.matching import match
from detlab.evaluation.pairing import places_in_runs
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import Curves, defined_mean
from detlab.utils.seeding import generator

Floats = NDArray[np.float64]
DRAWS = 100
SEED_COUNTS = (3, 5)


@dataclass(frozen=True)
class Arms:
    """Arms whose runs vary by one point between seeds. All of the studies are simulated at once."""

    noises: tuple[float, ...] = (1, 1, 1)  # the baseline's first
    correlation: float = 0  # between the runs of one seed
    deltas: tuple[float, ...] = (0,)  # from the baseline, in points: one for each other arm, or one for all

    def runs(self, studies: int, seeds: int) -> Floats:
        """Return the runs' scores [N, K, S], less their arm's true mean."""
        random = generator("arms", repr(self), seeds)
        shared, own = (random.normal(size=(studies, rows, seeds)) for rows in (1, len(self.noises)))
        return (self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * own) * np.array(self.noises)[:, None]


def reaches(runs: Floats, comparisons: int, error: float) -> Floats:
    """Return half the width [N, K - 1] of each arm's interval."""
    (_, arms, seeds), found = runs.shape, []
    quantile = np.vectorize(lambda freedom: dunnett(freedom * (seeds - 1), comparisons, error), otypes=[float])
    for arm in range(1, arms):
        variance, freedom = seed_noise(runs[:, [arm, *np.delete(range(arms), arm)]])
        distinct, places = np.unique(freedom, return_inverse=True)
        found.append(quantile(distinct)[places] * np.sqrt(variance / seeds))
    return np.stack(found, axis=1)


def simulate_arms(world: Arms, seeds: int, studies: int) -> tuple[float, float]:
    """Return how often all intervals hold, and how many times narrower they are than paired t with Bonferroni."""
    runs, comparisons = world.runs(studies, seeds), len(world.noises) - 1
    differences, reach = runs[:, 1:] - runs[:, :1], reaches(runs, comparisons, ERROR_RATE)
    paired = bonferroni(seeds - 1, comparisons, ERROR_RATE) * differences.std(axis=2, ddof=1) / seeds**0.5
    return (abs(differences.mean(axis=2)) <= reach).all(axis=1).mean(), paired.mean() / reach.mean()


def simulate_budget(world: Arms, budgets: tuple[int, ...], studies: int, corrected: bool = True) -> tuple[float, float]:
    """Add seeds to the open arms from the third on, and report when the runs reach each of `budgets` in turn.

    Return how often all intervals of all reports hold, and the mean number of runs.
    """
    arms, most = len(world.noises), min(budgets[-1] // 2, 100)
    runs, deltas = world.runs(studies, most), np.broadcast_to(world.deltas, arms - 1)
    unsettled, missed, spent = np.ones((studies, arms - 1), bool), np.zeros(studies, bool), np.full(studies, 3 * arms)
    for seeds in range(3, most + 1):
        going, before = unsettled.any(axis=1) & (spent <= budgets[-1]), unsettled.copy()
        for pattern in np.unique(before[going], axis=0):
            rows, columns = np.flatnonzero(going & (before == pattern).all(axis=1)), np.flatnonzero(pattern)
            table = runs[rows][:, [0, *(columns + 1)], :seeds]
            errors = (table[:, 1:] - table[:, :1]).mean(axis=2)
            reach = reaches(table, arms - 1, error_rates(corrected)[0])
            settled = is_settled(deltas[columns] + errors - reach, deltas[columns] + errors + reach, 100 * MARGIN)
            missed[rows] |= (settled & (abs(errors) > reach)).any(axis=1)
            unsettled[np.ix_(rows, columns)] = ~settled
            following = spent[rows] + (~settled).sum(axis=1) + 1
            for count, budget in enumerate(budgets, start=1):
                last = (spent[rows] <= budget) & (following > budget)
                reach = reaches(table[last], arms - 1, error_rates(count if corrected else 0)[1])
                missed[rows[last]] |= (~settled[last] & (abs(errors[last]) > reach)).any(axis=1)
            unsettled[rows[following > budgets[-1]]] = False
            spent[rows] = np.where(unsettled[rows].any(axis=1), following, spent[rows])
    return 1 - missed.mean(), spent.mean()


class World(Protocol):
    images: int
    seed_noise: float

    def true_delta(self) -> float: ...

    def study(self, random: np.random.Generator, seeds: int) -> tuple[Floats, Floats]:
        """Two arms' scores with new seeds on new images [2, S], and their differences on drawn sets, widened [S, B]."""


@dataclass(frozen=True)
class Additive:
    """The noises are standard deviations of one seed's difference. The images' effects are skewed."""

    seed_noise: float = 0
    image_noise: float = 0
    interaction_noise: float = 0
    delta: float = 0
    images: int = 80

    def true_delta(self) -> float:
        return self.delta

    def study(self, random: np.random.Generator, seeds: int) -> tuple[Floats, Floats]:
        by_image = self.image_noise * (random.gamma(4, size=self.images) - 4) / 2
        by_both = self.interaction_noise * random.normal(size=(2, seeds, self.images)) / 2**0.5
        scores = self.seed_noise * random.normal(size=(2, seeds, 1)) / 2**0.5 + by_both * np.sqrt(self.images)
        scores[0] += self.delta + by_image * np.sqrt(self.images)
        draws = (scores[0] - scores[1])[:, random.integers(self.images, size=(DRAWS, self.images))].mean(axis=2)
        return scores.mean(axis=2), draws * np.sqrt(self.images / (self.images - 1))


@dataclass(frozen=True)
class Detectors:
    """Two arms that each suit some images better. Skill decides which objects a run finds, and how tightly."""

    advantage: float = 0  # in skill
    seed_noise: float = 0.05
    image_noise: float = 0.4
    images: int = 60
    classes: int = 3

    def true_delta(self) -> float:
        """Zero by symmetry, or else measured on 200,000 images."""
        if not self.advantage:
            return 0
        population, random = replace(self, images=2000), generator("population")
        deltas = []
        for _ in range(100):
            truth, ease = population._validation_set(random)
            skill = ease + random.normal(0, self.image_noise, population.images) + random.normal(0, self.seed_noise)
            luck = int(random.integers(2**32))
            runs = [_detect(truth, skill + gain, generator(luck)) for gain in (self.advantage, 0)]
            ours, theirs = (defined_mean(Curves(match(truth, run)).precision()) for run in runs)
            deltas.append(ours - theirs)
        return float(np.mean(deltas))

    def study(self, random: np.random.Generator, seeds: int) -> tuple[Floats, Floats]:
        truth, ease = self._validation_set(random)
        arms = []
        for gain in (self.advantage, 0):
            skill = ease + gain + random.normal(0, self.image_noise, self.images)
            tables = [
                match(truth, _detect(truth, skill + luck, random)) for luck in random.normal(0, self.seed_noise, seeds)
            ]
            arms.append([[defined_mean(Curves(table).precision()), *resample(table, draws=DRAWS)] for table in tables])
        return np.array(arms)[..., 0], np.subtract(*arms)[:, 1:] * inflation_factor(truth)

    def _validation_set(self, random: np.random.Generator) -> tuple[GroundTruth, Floats]:
        """Images with very unequal numbers of objects, of ever rarer classes; and how easy each image is."""
        images = np.arange(self.images).repeat(random.negative_binomial(2, 0.3, self.images))
        count, frequencies = len(images), np.arange(1, self.classes + 1) ** -1.5
        truth = GroundTruth(
            classes=tuple(map(str, range(self.classes))),
            category_ids=tuple(range(self.classes)),
            image_ids=tuple(range(self.images)),
            files=("",) * self.images,
            sizes=np.zeros((self.images, 2), np.int64),
            images=images,
            labels=random.choice(self.classes, count, p=frequencies / frequencies.sum()),
            boxes=np.outer(places_in_runs(images), [100.0, 0, 0, 0]) + np.array([0, 0, 50, 50]),
            areas=np.full(count, 2500.0),
            crowd=np.zeros(count, bool),
        )
        return truth, random.normal(0, 0.7, self.images)


def _detect(truth: GroundTruth, skill: Floats, random: np.random.Generator) -> Detections:
    """A good and a poor try at each object, given the run's `skill` on each image."""
    objects = np.tile(np.arange(len(truth.labels)), 2)
    quality = (
        skill[truth.images[objects]] + random.normal(0, 0.5, len(objects)) - 2 * (np.arange(len(objects)) > objects)
    )
    errors = random.normal(size=(len(objects), 4)) * (3 * np.exp(-quality / 2))[:, None]
    scores = expit(quality + random.normal(0, 0.7, len(objects)))
    return Detections(truth.images[objects], truth.labels[objects], truth.boxes[objects] + errors, scores)


DESIGNS = ((2, 3), (3, 3), (4, 6), (5, 5), (10, 3))  # arms and seeds
ARM_WORLDS = {
    "equal noise": lambda arms: Arms((1,) * arms),
    "one arm twice as noisy": lambda arms: Arms((1,) * (arms - 1) + (2,)),
    "the baseline twice as noisy": lambda arms: Arms((2,) + (1,) * (arms - 1)),
    "one arm three times as noisy": lambda arms: Arms((1,) * (arms - 1) + (3,)),
    "seeds pair (correlation 0.5)": lambda arms: Arms((1,) * arms, 0.5),
    "seeds pair (correlation 0.8)": lambda arms: Arms((1,) * arms, 0.8),
}
BUDGET_WORLDS = {
    "no differences": Arms((1,) * 4),
    "differences of 0, −1 and −7 points": Arms((1,) * 4, deltas=(0, -1, -7)),
    "all at the margin": Arms((1,) * 4, deltas=(-100 * MARGIN,)),
    "one arm twice as noisy": Arms((1, 1, 1, 2)),
    "seeds pair (correlation 0.8)": Arms((1,) * 4, 0.8),
}
BUDGETS = ((24,), (100,), (24, 48, 96))  # runs in all at each report
WORLDS = {
    "images alone": Additive(image_noise=0.01),
    "seeds on images alone": Additive(interaction_noise=0.01),
    "all three": Additive(0.01, 0.006, 0.01),
    "all three, 10 images": Additive(0.005, 0.01, 0.005, images=10),
    "just over the margin": Additive(0.002, 0.001, 0.002, delta=1.01 * MARGIN),
}
DETECTOR_WORLDS = {
    "equal detectors, no seed noise": Detectors(seed_noise=0),
    "equal detectors, noisy seeds": Detectors(seed_noise=0.3, image_noise=0.1),
    "equal detectors, 30 classes, no seed noise": Detectors(seed_noise=0, classes=30),
    "equal detectors, 10 images, no seed noise": Detectors(seed_noise=0, images=10),
    "a better detector": Detectors(advantage=0.3),
}


@dataclass(frozen=True)
class Outcome:
    """Shares of the studies, and the intervals' mean width over that of the plain paired t interval."""

    coverage: float
    false_verdicts: float
    true_verdicts: float
    t_coverage: float
    width: float  # infinite where the seeds do not differ, so that there is no t interval

    def cells(self) -> list[str]:
        against_t = [f"{self.t_coverage:.1%}", f"{self.width:.2f}"] if np.isfinite(self.width) else ["-", "-"]
        return [f"{share:.1%}" for share in (self.coverage, self.false_verdicts, self.true_verdicts)] + against_t


def simulate(world: World, studies: int) -> dict[int | None, Outcome]:
    """The outcome by the number of seeds; and under None, where seeds add no noise, that of two results files."""
    random, delta = generator("studies", repr(world)), world.true_delta()
    results = [world.study(random, max(SEED_COUNTS)) for _ in range(studies)]
    outcomes = {}
    if not world.seed_noise:
        found = [Difference.over_images(aps[0, 0] - aps[1, 0], draws[0], world.images) for aps, draws in results]
        outcomes[None] = _outcome(found, delta, np.zeros(studies))
    for seeds in SEED_COUNTS:
        firsts = [(scores[:, :seeds], draws[:seeds]) for scores, draws in results]
        errors = np.std([ours - theirs for (ours, theirs), _ in firsts], axis=1, ddof=1) / seeds**0.5
        found = [Difference.over_seeds_and_images(*study, world.images) for study in firsts]
        outcomes[seeds] = _outcome(found, delta, stdtrit(seeds - 1, 0.975) * errors)
    return outcomes


def _outcome(found: list[Difference], delta: float, t_reach: Floats) -> Outcome:
    right = {"better": delta > 0, "worse": delta < 0, "equivalent": abs(delta) <= MARGIN}
    verdicts = [right.get(difference.verdict(MARGIN)) for difference in found]
    low, high = np.transpose([difference.interval() for difference in found])
    return Outcome(
        coverage=np.mean((low <= delta) & (delta <= high)),
        false_verdicts=verdicts.count(False) / len(found),
        true_verdicts=verdicts.count(True) / len(found),
        t_coverage=np.mean([abs(difference.delta - delta) for difference in found] <= t_reach),
        width=np.mean(high - low) / np.mean(2 * t_reach) if t_reach.mean() > 1e-12 else np.inf,
    )


def deal_real_runs(folders: list[Path], studies: int) -> tuple[float, float]:
    """Deal runs that differ in nothing into 3 arms of 3. Return how often all intervals of mAP, and of loss, hold 0."""
    sampler, random, held = Resampler(DRAWS), generator("deals"), []
    runs = [sampler.run(0, folder) for folder in folders]
    for _ in range(studies):
        dealt = random.permutation(len(runs))[:9].reshape(3, 3)
        _, *arms = compare_arms({str(row): [runs[place] for place in row] for row in dealt}, sampler, 1).arms
        verdicts = np.array([(arm.verdict, arm.loss and arm.loss.verdict) for arm in arms])
        held.append(~np.isin(verdicts, ("better", "worse")).any(axis=0))
    return tuple(np.mean(held, axis=0))


def _print_row(*cells: str, head: bool = False) -> None:
    row = f"| {' | '.join(cells)} |"
    print(f"\n{row}\n{'|---' * len(cells)}|" if head else row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=5000)
    parser.add_argument("--detector-studies", type=int, default=200)
    parser.add_argument("--runs", type=Path, nargs="+")
    options = parser.parse_args()
    if options.runs:
        print("Coverage: {:.1%} for mAP, {:.1%} for the loss".format(*deal_real_runs(options.runs, options.studies)))
        return
    _print_row("World", *(f"{arms} × {seeds}" for arms, seeds in DESIGNS), head=True)
    for name, make in ARM_WORLDS.items():
        found = (simulate_arms(make(arms), seeds, 10 * options.studies) for arms, seeds in DESIGNS)
        _print_row(name, *(f"{coverage:.1%}, {narrower:.2f}×" for coverage, narrower in found))
    headers = (f"{', '.join(map(str, budgets))} runs" for budgets in BUDGETS)
    _print_row("World", *headers, "100 runs, not corrected", head=True)
    for name, arms in BUDGET_WORLDS.items():
        cases = [*((budgets, True) for budgets in BUDGETS), ((100,), False)]
        found = (simulate_budget(arms, budgets, 2 * options.studies, corrected) for budgets, corrected in cases)
        _print_row(name, *(f"{coverage:.1%}" for coverage, _ in found))
    shares = "Coverage", "False verdicts", "True verdicts", "Coverage of t"
    _print_row("World", "Seeds", *shares, "Width over t", head=True)
    for worlds, studies in ((WORLDS, options.studies), (DETECTOR_WORLDS, options.detector_studies)):
        for name, world in worlds.items():
            for seeds, outcome in simulate(world, studies).items():
                _print_row(name, str(seeds or "files"), *outcome.cells())


if __name__ == "__main__":
    main()
