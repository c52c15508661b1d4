"""The program that tells MLflow or Weights & Biases of a run. It reads the run's events as lines of JSON.

It imports nothing of detlab, and so starts without torch.
"""

import importlib
import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

LINGERING_SECONDS = 300  # after the last event, for which it keeps trying to reach its server

Figures = dict[str, float]


class MlflowLogger:
    """A study is an experiment, and a run's arm is its tag `arm`."""

    def __init__(self, run: dict[str, Any]) -> None:
        self.mlflow = mlflow = importlib.import_module("mlflow")
        self.client = client = mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or run["study"] or "detlab"
        if not client.get_experiment_by_name(name):
            with suppress(mlflow.MlflowException):  # another run of the study was quicker
                client.create_experiment(name)
        experiment = client.get_experiment_by_name(name).experiment_id
        tags = {key: run[key] for key in ("detlab_id", "folder", "study", "arm") if run[key]}
        found = client.search_runs([experiment], f"tags.detlab_id = '{run['detlab_id']}'")
        stored = found[0] if found else client.create_run(experiment, tags=tags, run_name=run["name"])
        self.id, self.last_step = stored.info.run_id, stored.data.metrics.get("step", 0)
        client.update_run(self.id, status="RUNNING")
        if not stored.data.params:  # which can never change
            settings = [mlflow.entities.Param(key, str(value)) for key, value in run["settings"].items()]
            client.log_batch(self.id, params=settings)

    def on_epoch(self, row: Figures) -> None:
        self.last_step = row["step"]
        self.on_end(row)

    def on_end(self, figures: Figures) -> None:
        when = int(1000 * time.time()), int(self.last_step)
        self.client.log_batch(self.id, [self.mlflow.entities.Metric(*item, *when) for item in figures.items()])

    def close(self, finished: bool) -> None:
        self.client.set_terminated(self.id, "FINISHED" if finished else "KILLED")


class WandbLogger:
    """A study is a project, and a run's arm is its group."""

    def __init__(self, run: dict[str, Any]) -> None:
        project = (run["study"] or "detlab").translate(str.maketrans(dict.fromkeys("/\\#?%:", "-")))[:128]
        self.run = importlib.import_module("wandb").init(
            project=os.environ.get("WANDB_PROJECT") or project,
            group=run["arm"] and run["arm"][:128],
            name=run["name"],
            id=run["detlab_id"],
            resume="allow",
            dir=run["folder"],
            config=run["settings"],
        )
        self.last_step = self.run.step - 1

    def on_epoch(self, row: Figures) -> None:
        self.run.log(row, step=row["step"], commit=True)

    def on_end(self, figures: Figures) -> None:
        self.run.summary.update(figures)

    def close(self, finished: bool) -> None:
        self.run.finish(exit_code=0 if finished else 1)


def main(name: str) -> None:
    lines: SimpleQueue[bytes] = SimpleQueue()

    def read() -> None:
        """Keep the pipe empty, so that the run never waits to write to it."""
        for line in sys.stdin.buffer:
            lines.put(line)
        lines.put(b"")
        time.sleep(LINGERING_SECONDS)
        os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    events, event = map(json.loads, iter(lines.get, b"")), "start"
    logger: Any = {"mlflow": MlflowLogger, "wandb": WandbLogger}[name](next(events)[1])
    for event, figures in events:
        if event == "end":
            logger.on_end(figures)
        elif figures["step"] > logger.last_step:  # a resumed run tells all of its epochs again
            logger.on_epoch(figures)
    logger.close(finished=event == "end")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Exception:
        traceback.print_exc()
        os._exit(1)  # an ordinary exit would wait for the standard input, which the reading thread holds
