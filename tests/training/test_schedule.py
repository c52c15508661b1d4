import pytest

from detlab.cfg.loader import load_settings
from detlab.training.schedule import Phase, scaled_to_length, schedule_at, size_phases

FULL = [Phase(1, 320)]


def settings(**options):
    return load_settings({"data": ".", "imgsz": 320, "lr": 0.01, "momentum": 0.937, **options})


def test_the_learning_rate_rises_holds_and_falls():
    given = settings(warmup="10%", hold="50%")
    rates = [schedule_at(progress, 10, given, FULL).hyperparameters.lr for progress in (0.05, 0.3, 0.75, 1)]
    assert rates == pytest.approx([0.005, 0.01, 0.005, 0])
    assert schedule_at(0.625, 10, settings(hold="50%", decay="cosine"), FULL).hyperparameters.lr == pytest.approx(
        0.0085355, 1e-4
    )


def test_the_reference_recipe_warms_up_as_published():
    start, warm, end = (schedule_at(p, 100, settings(recipe="reference"), FULL) for p in (0, 0.03, 1))
    assert (*start.hyperparameters[:3], start.accumulate) == pytest.approx((0, 0.1, 0.8, 1))
    assert (*warm.hyperparameters[:3], warm.accumulate) == pytest.approx((0.009703, 0.009703, 0.937, 4))
    assert end.hyperparameters.lr == pytest.approx(0.0001)
    assert [schedule_at(p, 100, settings(recipe="reference"), FULL).mosaic for p in (0.89, 0.91)] == [True, False]


def test_small_objects_raise_the_early_sizes():
    given = settings(progressive=[[0.4, 0.5], [0.75, 0.7]])
    assert [phase.size for phase in size_phases(given, 320, 32, 0)] == [160, 224, 320]
    assert [phase.size for phase in size_phases(given, 320, 32, 200)] == [224, 224, 320]
    assert [phase.size for phase in size_phases(given, 320, 32, 900)] == [320, 320, 320]


def test_the_recipe_follows_the_length_and_keeps_what_is_given():
    short, long = (
        scaled_to_length(settings(augment={"value": 0.3}), 16, 10 * epochs, epochs, None) for epochs in (10, 8100)
    )
    assert (short["lr"], short["momentum"], short["augment"].scale, short["augment"].value) == (0.03, 0.8, 0.232, 0.3)
    assert (long["lr"], long["momentum"], long["augment"].scale, long["augment"].value) == (0.00667, 0.9, 0.5, 0.3)
