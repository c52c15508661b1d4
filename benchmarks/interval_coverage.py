"""Simulate studies whose true difference is known, and count how often the interval and the verdict are right.

    python benchmarks/interval_coverage.py [--studies 5000] [--detector-studies 500]

An additive world scores a run by a mean over images, and has each source of noise in turn. A detector world makes
boxes, and scores and resamples them as `detlab compare` does.
"""

import argparse
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from detlab.ablation.comparison import MARGIN
from detlab.ablation.resampling import inflation_factor, resample
from detlab.ablation.statistics import Difference
from detlab.evaluation.matching import match
from detlab.evaluation.pairing import places_in_runs
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import Curves, defined_mean
from detlab.utils.seeding import generator

Floats = NDArray[np.float64]
DRAWS = 100
SEED_COUNTS = (3, 5)


class World(Protocol):
    images: int
    seed_noise: float

    def true_delta(self) -> float: ...

    def study(self, random: np.random.Generator, seeds: int) -> tuple[Floats, Floats]:
        """New seeds' paired differences on a new set of images [S], and on sets drawn from it, widened [S, B]."""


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
        by_both = self.interaction_noise * random.normal(size=(seeds, self.images))
        by_seed = self.seed_noise * random.normal(size=(seeds, 1))
        values = self.delta + by_seed + (by_image + by_both) * np.sqrt(self.images)
        draws = values[:, random.integers(self.images, size=(DRAWS, self.images))].mean(axis=2)
        return values.mean(axis=1), draws * np.sqrt(self.images / (self.images - 1))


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
        differences = np.subtract(*arms)
        return differences[:, 0], differences[:, 1:] * inflation_factor(truth)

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


WORLDS = {
    "seeds alone": Additive(seed_noise=0.01),
    "seeds, and negligible images": Additive(0.01, 0.0005, 0.0005),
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
        found = [Difference.over_images(deltas[0], draws[0], world.images) for deltas, draws in results]
        outcomes[None] = _outcome(found, delta)
    for seeds in SEED_COUNTS:
        firsts = [(deltas[:seeds], draws[:seeds]) for deltas, draws in results]
        outcomes[seeds] = _outcome([Difference.over_seeds_and_images(*study, world.images) for study in firsts], delta)
    return outcomes


def _outcome(found: list[Difference], delta: float) -> Outcome:
    right = {"better": delta > 0, "worse": delta < 0, "equivalent": abs(delta) <= MARGIN}
    verdicts = [right.get(difference.verdict(MARGIN)) for difference in found]
    low, high = np.transpose([difference.interval() for difference in found])
    t_reach = np.zeros(len(found))
    if seeds := found[0].seeds:
        t_reach = stdtrit(seeds - 1, 0.975) * np.sqrt([difference.seed_variance / seeds for difference in found])
    return Outcome(
        coverage=np.mean((low <= delta) & (delta <= high)),
        false_verdicts=verdicts.count(False) / len(found),
        true_verdicts=verdicts.count(True) / len(found),
        t_coverage=np.mean([abs(difference.delta - delta) for difference in found] <= t_reach),
        width=np.mean(high - low) / np.mean(2 * t_reach) if t_reach.mean() > 1e-12 else np.inf,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=5000)
    parser.add_argument("--detector-studies", type=int, default=500)
    options = parser.parse_args()
    print("| World | Seeds | Coverage | False verdicts | True verdicts | Coverage of t | Width over t |")
    print("|---" * 7 + "|")
    for worlds, studies in ((WORLDS, options.studies), (DETECTOR_WORLDS, options.detector_studies)):
        for name, world in worlds.items():
            for seeds, outcome in simulate(world, studies).items():
                print(f"| {name} | {seeds or 'files'} | {' | '.join(outcome.cells())} |", flush=True)


if __name__ == "__main__":
    main()
