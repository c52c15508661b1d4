import json
import subprocess
import sys
from pathlib import Path

import pytest

from detlab.cli.main import COMMANDS, main

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_train_py_and_val_py_agree_and_take_yolov5s_spellings(tiny, tmp_path, capsys):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "import detlab\nprint(1)\n@detlab.register_activation('bent')\ndef bent(x):\n    return x.relu() - x / 9\n"
    )
    common = ["--data", str(tiny["data"]), "--json", "--plugin", str(plugin), "--device", "cpu"]
    options = ["--cfg", tiny["model"], "--img", "64", "--batch-size", "8", "--epochs", "8", "--act", "bent"]

    def run(script, *arguments):
        command = [sys.executable, ROOT / script, *common, *arguments]
        return json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)

    trained = run("train.py", *options, "--set", "plots=false")
    assert trained["weights"] == str(Path("runs/train/last.safetensors")) and trained["images_per_second"] > 0
    before = set(tmp_path.rglob("*"))
    scored = run("val.py", "--weights", trained["weights"])
    assert scored["metrics"] == pytest.approx(trained["metrics"]) and len(scored["metrics"]) == 12
    assert list(scored["per_class"]) == ["disc", "block", "wedge"] and set(tmp_path.rglob("*")) == before

    folder = tmp_path / "runs/train"
    pair = ["--gt", str(folder / "ground_truth.json"), "--detections", str(folder / "predictions.json")]
    assert main(["val", *pair, "--evaluator", "pycocotools"]) == 0
    assert f"{100 * trained['metrics']['AR100']:.1f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--epoch 3", "--epochs"),
        ("--epochs 0", "epochs is 0"),
        ("--epochs many", "epochs is 'many'"),
        ("--steps 3 --epochs 3", "Give one of them"),
        ("--epochs 3 --time 1m", "Give one of them"),
        ("--time 10", "Give it a unit"),
        ("--imgsz 100", "Try 112"),
        ("--batch lots", "batch is 'lots'"),
        ("--lr nan", "lr is nan"),
        ("--act hardswsh", "Did you mean 'hardswish'"),
        ("--act silu,nek=relu", "Did you mean 'neck'"),
        ("--set hue=0", "Did you mean 'augment.hue'"),
        ("--set lr0=0.01", "not that of Muon"),
        ("--lr0 0.01", "not that of Muon"),
        ("lr0=0.01", "not that of Muon"),
        ("fliplr=0", "--set fliplr=VALUE"),
        ("--sync-bn", "--set sync_bn=VALUE"),
        ("--patience -1", "patience is -1"),
        ("--logger csv --logger csv,mlfow", "mlfow"),
        ("--project runs", "--out"),
        ("--set epochs", "expected key=value"),
        ("--set optimizer=adam", "Did you mean 'adamw'"),
        ("--set freeze=*", "freeze"),
        ("--recipe refrence", "Did you mean 'reference'"),
        ("--device 63", "--device 63"),
        ("--weights nothing.safetensors", "nothing.safetensors"),
        ("--config nothing.yaml", "nothing.yaml"),
        ("--resume", "Give that run's folder"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2_before_anything_is_written(
    tiny, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--json", "--data", str(tiny["data"]), "--model", tiny["model"], *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and not list(tmp_path.iterdir())


def test_options_reach_the_settings_with_their_types(monkeypatch):
    given = {}
    monkeypatch.setattr("detlab.train", lambda out, resume, started, **options: given.update(options) or {})
    words = "--data d --cfg m --img-size 64 --batch-size auto --steps 7 --lr 1e-3 --seed 0 --device 0 --amp false"
    assert main(["train", "--json", *words.split(), "--weights", "", "--skip-bad", "--hyp", "h.yaml"]) == 0
    numbers = {"imgsz": 64, "steps": 7, "lr": 0.001, "seed": 0}
    texts = {"data": "d", "model": "m", "batch": "auto", "device": "0", "amp": "false"}
    assert given == numbers | texts | {"skip_bad": True, "config": Path("h.yaml")}


def test_no_help_imports_torch():
    script = (
        "import sys; from detlab.cli.main import COMMANDS, main\n"
        "for command in [[], *([name] for name in COMMANDS)]: main([*command, '--help'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert all(f"detlab {name}" in shown for name in COMMANDS) and "Passes over" in shown
