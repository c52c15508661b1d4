from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.stats import multivariate_t, ttest_1samp, ttest_ind

from benchmarks.interval_coverage import (
    ARM_WORLDS,
    BUDGET_WORLDS,
    DETECTOR_WORLDS,
    WORLDS,
    Additive,
    simulate,
    simulate_arms,
    simulate_budget,
)
from detlab.ablation.quantiles import dunnett
from detlab.ablation.statistics import Difference, Family, SampleSize, advice, is_settled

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


def test_on_simulated_detectors_it_covers_where_the_t_interval_does_not():
    outcome = simulate(DETECTOR_WORLDS["equal detectors, no seed noise"], 30)[5]
    assert outcome.coverage >= 0.9 > outcome.t_coverage


@pytest.mark.parametrize("name", [name for name in ARM_WORLDS if "three times" not in name])
def test_three_arms_of_three_seeds_are_covered_and_narrower_than_by_paired_t(name):
    coverage, narrower = simulate_arms(ARM_WORLDS[name](3), 3, 50_000)
    assert coverage >= 0.93
    assert narrower >= (1.8 if name == "equal noise" else 1.1)


@pytest.mark.parametrize("name", BUDGET_WORLDS)
@pytest.mark.slow
def test_a_budget_holds_the_error_rate_over_all_its_looks(name):
    assert simulate_budget(BUDGET_WORLDS[name], (24, 48, 96), 4000)[0] >= 0.94
    assert simulate_budget(BUDGET_WORLDS[name], (96,), 2000, corrected=False)[0] < 0.92


@pytest.mark.parametrize(("freedom", "comparisons", "sides"), [(6, 2, 2), (2, 3, 1), (40, 5, 2)])
def test_dunnetts_quantile_is_that_of_the_multivariate_t(freedom, comparisons, sides):
    limits = np.full(comparisons, dunnett(freedom, comparisons, 0.05, sides))
    joint = multivariate_t(shape=(1 + np.eye(comparisons)) / 2, df=freedom, seed=0)
    assert joint.cdf(limits, lower_limit=-limits if sides == 2 else None) == pytest.approx(0.95, abs=0.001)


def test_two_arms_get_the_two_sample_t_interval_or_the_paired_one_if_their_seeds_pair():
    scores, draws = np.array([[0.51, 0.53, 0.516, 0.498], [0.5, 0.49, 0.507, 0.512]]), np.zeros((4, 50))
    found = Difference.over_seeds_and_images(scores, draws, 100)
    assert found.interval() == pytest.approx(tuple(ttest_ind(*scores).confidence_interval(0.95)))
    found = Difference.over_seeds_and_images(scores + np.array([0, 0.3, -0.3, 0.1]), draws, 100)
    assert found.interval() == pytest.approx(tuple(ttest_1samp(scores[0] - scores[1], 0).confidence_interval(0.95)))


@pytest.mark.parametrize(
    ("low", "high", "settled"),
    [(0.001, 0.1, True), (-0.1, -0.006, True), (-0.004, 0.004, True), (-0.1, -0.001, False), (-0.004, 0.1, False)],
)
def test_an_arm_is_open_until_it_has_a_verdict_and_a_side_of_the_margin(low, high, settled):
    assert is_settled(low, high, MARGIN) == settled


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
    comparisons = Family(comparisons)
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
