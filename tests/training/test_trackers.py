"""MLflow and Weights & Biases. The real libraries run against a server on loopback, and offline."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest

import detlab
from detlab.training import trackers
from detlab.utils.errors import DetlabError, StoppedError

ARM = "leaky_relu(0.2)"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in (trackers.NO_TELEMETRY | folders | {"WANDB_MODE": "offline"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def stopped_and_resumed(tiny, tmp_path, stop_after, monkeypatch):
    """Gives a function that trains a run of a study in two parts."""
    monkeypatch.setattr(trackers, "WAIT_SECONDS", 60)  # the machine may be busy

    def train(logger):
        (tmp_path / "paper").mkdir()
        (tmp_path / "paper/study.json").write_text(json.dumps({"folders": {ARM: "leaky"}}))
        stop_after(4)
        with pytest.raises(StoppedError):
            detlab.train(**tiny | {"epochs": 3}, logger=logger, out="paper/runs/leaky/seed0")
        return detlab.train(resume=True, out="paper/runs/leaky/seed0")

    return train


@pytest.fixture
def mlflow_server(monkeypatch):
    """Gives a function that asks the server's REST interface."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///server.db"
    server = psutil.Popen([sys.executable, "-m", "mlflow", "server", *options.split()], stdout=subprocess.DEVNULL)

    def ask(path, **body):
        content, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{address}/api/2.0/mlflow/{path}", content, headers)) as f:
            return json.load(f)

    try:
        for _ in range(600):
            with suppress(OSError):
                ask("experiments/get?experiment_id=0")
                break
            assert server.poll() is None
            time.sleep(0.3)
        yield ask
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
        server.wait()


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("mlflow") and find_spec("uvicorn")), reason="MLflow's server is not installed")
def test_mlflow_gets_one_run_with_its_arm_and_each_epoch_once(mlflow_server, stopped_and_resumed):
    was_imported = "mlflow" in sys.modules  # Ultralytics imports it in other tests
    result = stopped_and_resumed("mlflow")
    experiment = mlflow_server("experiments/get-by-name?experiment_name=paper")["experiment"]["experiment_id"]
    (run,) = mlflow_server("runs/search", experiment_ids=[experiment])["runs"]
    tags, params, metrics = ({x["key"]: x["value"] for x in run["data"][k]} for k in ("tags", "params", "metrics"))
    assert (run["info"]["status"], tags["arm"], params["loss.box_loss"]) == ("FINISHED", ARM, "ciou")
    assert metrics["final/mAP50-95"] == metrics["mAP50-95"] == pytest.approx(result.mAP)
    curve = mlflow_server(f"metrics/get-history?run_id={run['info']['run_id']}&metric_key=loss/box&max_results=9")
    assert [point["step"] for point in curve["metrics"]] == [3, 6, 9]
    assert ("mlflow" in sys.modules) == was_imported


def wandb_records(file):
    """Read a log of under 32 KiB: after a header of 7 bytes, each record has a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = file.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        yield Record.FromString(rest[7:end])
        rest = rest[end:]


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("wandb"), reason="wandb is not installed")
def test_wandb_gets_one_run_in_the_group_of_its_arm(stopped_and_resumed):
    result = stopped_and_resumed("wandb")
    parts = [list(wandb_records(file)) for file in sorted(result.folder.glob("wandb/offline-run-*/*.wandb"))]
    first, second = (next(record.run for record in part if record.HasField("run")) for part in parts)
    assert first.run_id == second.run_id and (second.project, second.run_group) == ("paper", ARM)
    assert [record.history.step.num for record in parts[1] if record.HasField("history")] == [3, 6, 9]
    updates = {item.key: item.value_json for record in parts[1] for item in record.summary.update}
    assert float(updates["final/mAP50-95"]) == pytest.approx(result.mAP)


@pytest.mark.parametrize(
    ("library", "warning"),
    [("raise OSError('refused')", "Logging to mlflow failed"), ("import time; time.sleep(99)", "has not finished")],
)
def test_a_tracker_that_fails_or_hangs_costs_a_warning(tiny, tmp_path, monkeypatch, capsys, library, warning):
    (tmp_path / "mlflow.py").write_text(library)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(trackers, "WAIT_SECONDS", 0.2 if "sleep" in library else 30)
    before = psutil.Process().children()
    assert detlab.train(**tiny, logger="mlflow", out="run").steps == 6
    left = set(psutil.Process().children()) - set(before)
    for process in left:
        process.kill()
    assert capsys.readouterr().err.count(warning) == 1 and len(left) == ("sleep" in library)


def test_a_missing_library_is_named_before_anything_is_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(DetlabError, match=r"pip install 'detlab\[wandb\]'"):
        detlab.train(**tiny, logger="CSV, wandb", out="run")
    assert not (tmp_path / "run").exists()
