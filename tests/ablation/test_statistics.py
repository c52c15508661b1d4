from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp

from benchmarks.interval_coverage import DETECTOR_WORLDS, WORLDS, Additive, simulate
from detlab.ablation.statistics import Difference, SampleSize, advice

MARGIN = 0.005


def difference(delta, *, seed=0.0, interaction=0.0, image=0.0, seeds=3):
    """On 100 images, from standard deviations."""
    return Difference(delta, seeds, 100, 1000, seed**2 + interaction**2, interaction**2, image**2)


@pytest.mark.parametrize("name", WORLDS)
@pytest.mark.slow
def test_intervals_cover_and_verdicts_are_seldom_false(name):
    for outcome in simulate(WORLDS[name], 1500).values():
        assert outcome.coverage >= 0.93
        assert outcome.false_verdicts <= 0.06
        if name in ("seeds alone", "seeds, and negligible images"):
            assert outcome.width <= 1.3


def test_on_simulated_detectors_it_covers_where_the_t_interval_does_not():
    outcome = simulate(DETECTOR_WORLDS["equal detectors, no seed noise"], 30)[5]
    assert outcome.coverage >= 0.9 > outcome.t_coverage


def test_correction_keeps_the_error_rate_of_a_whole_study():
    random, world, wrong = np.random.default_rng(0), Additive(0.01, 0.002, images=20), []
    for _ in range(600):
        baseline, *arms = (world.study(random, 5) for _ in range(5))
        found = [Difference.over_seeds_and_images(ap - baseline[0], draws - baseline[1], 20) for ap, draws in arms]
        wrong.append([any(arm.verdict(0, count) != "undecided" for arm in found) for count in (len(arms), 1)])
    corrected, uncorrected = np.mean(wrong, axis=0)
    assert corrected <= 0.06 < uncorrected


def test_without_image_noise_it_is_the_paired_t_interval():
    deltas = np.array([0.01, 0.03, 0.016, -0.002])
    found = Difference.over_seeds_and_images(deltas, np.tile(deltas[:, None], 50), 100)
    assert found.interval() == pytest.approx(tuple(ttest_1samp(deltas, 0).confidence_interval(0.95)))
    assert found.interval(5) == pytest.approx(tuple(ttest_1samp(deltas, 0).confidence_interval(0.99)))


def test_the_three_variances_are_told_apart():
    world = Additive(seed_noise=0.02, image_noise=0.005, interaction_noise=0.01, images=300)
    found = Difference.over_seeds_and_images(*world.study(np.random.default_rng(0), 100), world.images)
    variances = found.seed_variance - found.interaction_variance, found.image_variance, found.interaction_variance
    assert np.sqrt(variances) == pytest.approx([0.02, 0.005, 0.01], rel=0.2)


@pytest.mark.parametrize(
    ("delta", "noise", "verdict"),
    [(0.02, 0.002, "better"), (-0.02, 0.002, "worse"), (0.001, 0.001, "equivalent"), (0.004, 0.002, "undecided")],
)
def test_verdicts(delta, noise, verdict):
    assert difference(delta, seed=noise).verdict(MARGIN) == verdict


@pytest.mark.parametrize(
    ("undecided", "words"),
    [
        (difference(0.01, seed=0.01), r"About 7 seeds (now 3) would settle it."),
        (difference(0.01, image=0.01), "About 390 validation images (now 100) would settle it."),
        (difference(0.01, image=0.01, seeds=None), "About 390 validation images (now 100) would settle it."),
        (difference(0.01, interaction=0.01), "About 7 seeds (now 3) or 620 validation images (now 100) would"),
        (difference(0.01, seed=0.01, image=0.01), "About 17 seeds (now 3) and 570 validation images (now 100) would"),
        (difference(0.002, seed=0.1), "no practical study"),
    ],
)
def test_advice_names_what_is_short(undecided, words):
    assert words in advice(undecided, undecided.plans(MARGIN))


@given(st.floats(-0.02, 0.02), st.tuples(*[st.floats(0, 0.02)] * 3), st.integers(2, 6), st.integers(1, 5))
def test_a_plan_settles_it_and_is_the_least_that_does(delta, noises, seeds, comparisons):
    found = difference(delta, seed=noises[0], interaction=noises[1], image=noises[2], seeds=seeds)
    assume(found.verdict(MARGIN, comparisons) == "undecided")
    for plan in found.plans(MARGIN, comparisons):
        assert found.projected(plan).verdict(MARGIN, comparisons) != "undecided"
        if plan.seeds == seeds or plan.images == found.images:
            less = SampleSize(max(plan.seeds - 1, seeds), max(plan.images - 1, found.images))
            assert found.projected(less).verdict(MARGIN, comparisons) == "undecided"


def test_a_projection_foretells_the_width_of_a_larger_study():
    random, small = np.random.default_rng(0), Additive(0.004, 0.01, 0.02, images=50)
    large = replace(small, image_noise=0.005, interaction_noise=0.01, images=200)
    foretold, real = [], []
    for _ in range(100):
        pilot = Difference.over_seeds_and_images(*small.study(random, 5), 50)
        foretold.append(np.ptp(pilot.projected(SampleSize(10, 200)).interval()))
        real.append(np.ptp(Difference.over_seeds_and_images(*large.study(random, 10), 200).interval()))
    assert np.mean(foretold) == pytest.approx(np.mean(real), rel=0.2)
