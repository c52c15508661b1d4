from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from detlab.ablation.arms import data_reader, plan_arm, refuse_incomparable
from detlab.ablation.study import Study, read_study
from detlab.ablation.study_folder import StudyState
from detlab.cfg.shipped import shipped
from detlab.cfg.units import seconds
from detlab.models.activations import ACTIVATIONS
from detlab.utils.errors import DetlabError


def arms_of(text, folder):
    (folder / "study.yaml").write_text(text)
    return read_study(folder / "study.yaml").changed({}).arm_options()


def test_arms_and_axes_are_crossed(tmp_path):
    arms = arms_of(
        "settings: {lr: 0.5, augment: {hue: 0}}\n"
        "arms: {plain: , relu neck: {act: neck=relu, augment.mosaic: 0}}\n"
        "axes: {lr: [1e-2, 0.02]}\n",
        tmp_path,
    )
    assert list(arms) == ["plain lr=0.01", "plain lr=0.02", "relu neck lr=0.01", "relu neck lr=0.02"]
    assert arms["relu neck lr=0.02"] == {"lr": 0.02, "act": "neck=relu", "augment": {"hue": 0, "mosaic": 0}}


def test_a_region_changes_on_top_of_the_activation_axis(tmp_path):
    arms = arms_of("acts: [silu, mish]\narms: {all: , relu head: {act: head=relu}}\n", tmp_path)
    assert arms["mish relu head"] == {"act": "mish,head=relu"}


def test_names_stay_as_typed(tmp_path):
    assert list(arms_of("arms: {no: , 010: {lr: 1}, 1.10: {lr: 2}}", tmp_path)) == ["no", "010", "1.10"]


def test_paths_are_found_beside_the_file_and_options_win(tmp_path):
    (tmp_path / "set").mkdir()
    for name in "ab":
        (tmp_path / f"{name}.yaml").touch()
    (tmp_path / "study.yaml").write_text("settings: {data: set, epochs: 9}\naxes: {model: [a.yaml, b.yaml]}\nseeds: 2")
    study = read_study(tmp_path / "study.yaml").changed({"steps": 5}, seeds=4)
    options = {"data": str(tmp_path / "set"), "steps": 5, "model": str(tmp_path / "b.yaml")}
    assert study.arm_options()["model=b.yaml"] == options
    assert study.seed_list(7) == (7, 8, 9, 10)
    assert Study.parse(study.model_dump(mode="json")) == study


def test_a_path_may_start_at_home(tmp_path):
    assert arms_of("settings: {data: ~/set}\nacts: [silu, relu]", tmp_path)["relu"]["data"] == str(Path.home() / "set")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("act: [silu, relu]", r"study.yaml: unknown key 'act'. Did you mean 'acts'"),
        ("acts: [silu, relu]\nepochs: 3", r"study.yaml: 'epochs' is a setting of the runs. Move it under `settings`"),
        ("arms: {a: , b: {lrr: 1}}", r"study.yaml, arm 'b': unknown key 'lrr'"),
        ("axes: {lr: [0.1, -1]}", r"study.yaml, axes: lr is -1"),
        ("axes: {lr: 0.1}", r"study.yaml: axes.lr is 0.1"),
        ("arms: [silu, relu]", r"study.yaml: arms is \['silu', 'relu'\]"),
        ("arms: {1.1: , 1.10: }", "Put them in quotes"),
        ("arms: {a: , b: {seed: 1}}", "'b' sets `seed`"),
        ("acts: [silu]", "2 to 100 arms, and this has 1"),
        ("acts: [silu, silu]", "'silu' is given twice"),
        (f"acts: all\naxes: {{epochs: {list(range(1, 30))}}}", "2 to 100 arms"),
        ("acts: [silu, relu]\nseeds: [1, 1]", "different seeds"),
        ("acts: [silu, relu]\nseeds: 0", "seeds: give a count from 1"),
        ("acts: [silu, relu]\nslurm: {time: 1m}", "slurm.time: give at least 5m"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    with pytest.raises(DetlabError, match=message):
        arms_of(text, tmp_path)


def test_an_unknown_study_lists_the_shipped_ones():
    with pytest.raises(DetlabError, match="Did you mean 'regions'"):
        read_study("region")


@pytest.mark.parametrize("name", shipped("studies"))
def test_shipped_studies_have_distinct_arms_with_a_silu_baseline(name, tiny):
    arms, read = read_study(name).changed(tiny).arm_options(), data_reader()
    plans = {arm: plan_arm(arm, options, {}, read) for arm, options in arms.items()}
    refuse_incomparable(plans)
    assert next(iter(plans)) == "silu"
    assert len({plan.identity["initial weights"] for plan in plans.values()}) == 1
    assert name != "registry" or [arm.partition("(")[0] for arm in plans] == list(ACTIVATIONS)


@pytest.mark.parametrize(("epochs", "val_every"), [(2, 1), (15, 3), (50, 4), (300, 15)])
def test_a_learning_curve_gets_five_to_twenty_points(epochs, val_every, tiny):
    assert plan_arm("a", tiny | {"epochs": epochs}, {}, data_reader()).settings.val_every == val_every


@given(st.lists(st.text(max_size=80) | st.sampled_from(["A", "a", "a-2", "../a", "a/"]), unique=True))
def test_every_arm_gets_its_own_safe_folder_and_keeps_it(names):
    state = StudyState()
    state.name_folders(names[::2])
    before = dict(state.folders)
    state.name_folders(names)
    assert state.folders.items() >= before.items()
    assert len({folder.casefold() for folder in state.folders.values()}) == len(names)
    assert all(folder.replace("-", "_").join("xx").isidentifier() and folder for folder in state.folders.values())


@pytest.mark.parametrize(
    ("typed", "hours"),
    [("12:00:00", 12), ("'12:00:00'", 12), ("1-12", 36), ("2-00:30", 48.5), ("30:00", 0.5), ("4h", 4)],
)
def test_slurms_own_forms_of_a_time_are_read_as_slurm_does(typed, hours, tmp_path):
    (tmp_path / "study.yaml").write_text(f"slurm:\n  time: {typed}\n  options:\n    time: {typed}\n    nice: 010\n")
    slurm = read_study(tmp_path / "study.yaml").changed({}).slurm
    assert seconds(slurm.time) == 3600 * hours
    assert slurm.options == {"time": typed.strip("'"), "nice": "10"}
