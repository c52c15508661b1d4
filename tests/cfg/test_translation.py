import pytest
import yaml

import detlab
from detlab.ablation.study import read_study
from detlab.cfg.loader import gather_options, load_settings
from detlab.utils.errors import DetlabError

ARGS = {"task": "detect", "mode": "train", "optimizer": "SGD", "lr0": 0.02, "batch": 16, "nbs": 64, "epochs": 9}
HYP = {"lr0": 0.003, "lrf": 0.12, "momentum": 0.84, "weight_decay": 0.0004, "warmup_epochs": 2.0, "box": 0.03}
HYP |= {"cls": 0.24, "cls_pw": 1.0, "obj": 0.3, "obj_pw": 1.0, "iou_t": 0.2, "anchor_t": 4.0, "fl_gamma": 0.0}
HYP |= {"hsv_h": 0.01, "scale": 0.9, "perspective": 0.0, "fliplr": 0.0, "mixup": 0.2, "copy_paste": 0.0}


def value_of(settings, dotted):
    for key in dotted.split("."):
        settings = getattr(settings, key)
    return settings


@pytest.fixture
def from_file(tmp_path):
    def load(content, *assignments):
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(content))
        return load_settings(gather_options({"data": "."}, assignments, tmp_path / "theirs.yaml"))

    return load


@pytest.mark.parametrize(
    ("given", "key", "value"),
    [
        ("fliplr=0", "augment.flip_horizontal", 0),
        ("flipud=0.3", "augment.flip_vertical", 0.3),
        ("hsv_s=0.2", "augment.saturation", 0.2),
        ("mosaic=0", "augment.mosaic", 0),
        ("scale=0.9", "augment.scale", 0.9),
        ("scale=s", "scale", "s"),
        ("close_mosaic=10", "augment.close_mosaic", "10 epochs"),
        ("close_mosaic=5%", "augment.close_mosaic", "5%"),
        ("warmup_epochs=0.5", "warmup", "0.5 epochs"),
        ("cos_lr=True", "decay", "cosine"),
        ("lrf=0.1", "final_lr", 0.1),
        ("nbs=32", "nominal_batch", 32),
        ("freeze=2", "freeze", ("model.0", "model.1")),
        ("freeze=[3,22.cv2,neck]", "freeze", ("model.3", "model.22.cv2", "neck")),
        ("lr0=0.03 optimizer=SGD", "lr", 0.03),
        ("lr0=0.03 recipe=reference", "lr", 0.03),
        ("copy_paste=0", "recipe", "fast"),
    ],
)
def test_a_key_with_the_same_meaning_is_translated(given, key, value):
    assert value_of(load_settings(gather_options({"data": "."}, given.split())), key) == value


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("lr0=0.01", "not that of Muon.*`lr`"),
        ("lr0=0.01 recipe=reference optimizer=muon", "not that of Muon"),
        ("box=0.05", "`loss.box`.*`loss.anchor_box`"),
        ("copy_paste=0.3", "no such setting"),
        ("name=mine", "--out"),
        ("fliplr=0 augment.flip_horizontal=1", "the same setting"),
        ("fliplr=0 augment={flip_horizontal:1,flip_horizontal}", "the same setting"),
        ("cos_lr=maybe", "decay is 'maybe'"),
    ],
)
def test_another_key_is_refused_with_detlabs_setting(given, message):
    with pytest.raises(DetlabError, match=message):
        load_settings(gather_options({"data": "."}, given.split()))


def test_a_study_takes_their_keys_too(tmp_path):
    (tmp_path / "study.yaml").write_text("settings: {data: ., hsv_h: 0}\naxes: {fliplr: [0, 0.3]}\n")
    arms = [load_settings(arm).augment for arm in read_study(tmp_path / "study.yaml").arm_options().values()]
    assert [(arm.hue, arm.flip_horizontal) for arm in arms] == [(0, 0), (0, 0.3)]


def test_a_hyp_yaml_trains_with_sgd_and_the_anchor_based_gains(from_file):
    settings = from_file(HYP)
    assert (settings.optimizer, settings.lr, settings.final_lr, settings.momentum) == ("sgd", 0.003, 0.12, 0.84)
    assert (settings.weight_decay, settings.warmup, settings.ema, settings.scale) == (
        0.0004,
        "2.0 epochs",
        0.9999,
        None,
    )
    loss, augment = settings.loss, settings.augment
    assert (loss.anchor_box, loss.anchor_cls, loss.objectness, loss.box) == (0.03, 0.24, 0.3, 7.5)
    assert (augment.scale, augment.flip_horizontal, augment.mixup, augment.close_mosaic) == (0.9, 0, 0.2, "0 epochs")


def test_fl_gamma_chooses_the_focal_loss(from_file):
    assert [from_file(HYP | {"fl_gamma": gamma}).loss.class_loss for gamma in (0, 1.5)] == ["bce", "focal(gamma=1.5)"]


def test_a_files_lr0_never_reaches_another_optimizer(from_file):
    assert from_file(HYP, "recipe=fast").optimizer == "sgd"
    assert from_file(HYP, "optimizer=muon", "lr=auto").lr == "auto"
    with pytest.raises(DetlabError, match="not a learning rate for muon"):
        from_file(HYP, "optimizer=muon")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"optimizer": "sgd", "lr": 0.02, "epochs": 9, "recipe": "reference"}),
        ({"optimizer": "auto", "weight_decay": 0.0005}, {"optimizer": "muon", "lr": "auto", "weight_decay": "auto"}),
        ({"time": 1.5}, {"time": "1.5h", "epochs": None}),
        ({"batch": -1, "device": [0, 1], "compile": "default"}, {"batch": "auto", "device": "0,1", "compile": True}),
        ({"batch": 128, "weight_decay": 0.001}, {"weight_decay": 0.002}),
        ({"model": "a.pt", "pretrained": True}, {"model": None, "weights.name": "a.pt"}),
        ({"model": "m.yaml", "pretrained": "a.pt"}, {"model": "m.yaml", "weights.name": "a.pt"}),
        ({"box": 5.0, "cls": 0.7, "cls_pw": 0.0}, {"loss.box": 5, "loss.cls": 0.7, "loss.anchor_cls": 0.5}),
    ],
)
def test_an_args_yaml_keeps_its_meaning(from_file, changes, expected):
    settings = from_file(ARGS | changes)
    assert {key: value_of(settings, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARGS | {"single_cls": True, "cutmix": 0.2}, r"(?s)cutmix is 0.2.*theirs.yaml: single_cls is True"),
        (ARGS | {"task": "segment"}, "task is 'segment'"),
        (ARGS | {"cls_pw": 1.0}, "cls_pw is 1.0"),
        (ARGS | {"of_a_later_version": 1}, "unknown key"),
        (HYP | {"cls_pw": 0.0}, "cls_pw is 0.0"),
        (HYP | {"anchor_t": 2.9}, "anchor_t is 2.9"),
        ({"lr0": 0.01}, "not that of Muon"),
    ],
)
def test_a_file_that_needs_what_detlab_lacks_is_refused(from_file, content, message):
    with pytest.raises(DetlabError, match=message) as caught:
        from_file(content)
    assert "theirs.yaml" in str(caught.value)


@pytest.mark.slow
def test_the_args_yaml_that_ultralytics_writes_trains(tiny, tmp_path, capsys):
    from ultralytics.models.yolo.detect import DetectionTrainer

    theirs = {"model": "yolov8n.yaml", "data": str(tiny["data"]), "epochs": 1, "imgsz": 64, "pretrained": False}
    theirs |= {"fliplr": 0.0, "freeze": 2, "plots": False, "device": "cpu", "project": str(tmp_path)}
    args = DetectionTrainer(overrides=theirs).save_dir / "args.yaml"
    config = yaml.safe_load((detlab.train(config=args, out=tmp_path / "run").folder / "config.yaml").read_text())
    assert (config["augment"]["flip_horizontal"], config["augment"]["scale"], config["scale"]) == (0, 0.5, None)
    assert (config["optimizer"], config["lr"], config["freeze"]) == ("muon", 0.03, ["model.0", "model.1"])
    printed = capsys.readouterr().err
    assert "lr0, momentum and weight_decay are left out" in printed and config["patience"] == 100
