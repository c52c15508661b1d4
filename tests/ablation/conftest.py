import shutil

import pytest

import detlab
from detlab.data.demo import write_shapes


@pytest.fixture(scope="session")
def small(tiny, tmp_path_factory):
    """Options of a study whose runs take four steps, with enough validation images for an interval."""
    data = write_shapes(tmp_path_factory.mktemp("study-data"), train=16, val=12, size=64)
    return tiny | {"data": data, "amp": "off", "draws": 50}


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """The result of a study with an awkward name, an arm with other batches, and an arm that diverges."""
    arms = {
        "silu": {},
        '=<script>document.title="x"</script> $a_b$ | 50%': {"act": "relu"},
        "no mosaic": {"augment.mosaic": 0},
        "wild": {"optimizer": "sgd", "lr": 1e30},
    }
    return detlab.ablate(arms=arms, seeds=2, jobs=1, out=tmp_path_factory.mktemp("finished"), **small)


@pytest.fixture
def moved(finished, tmp_path):
    """A copy of that study's folder."""
    return shutil.copytree(finished.report.parent, tmp_path / "moved")


@pytest.fixture
def no_figures(monkeypatch):
    """They take most of a small study's time."""
    monkeypatch.setattr("detlab.ablation.report.page.draw_figures", lambda *_: [])
