"""`--device 0,1`: one run on several devices of this machine, through torchrun's launcher."""

import logging
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from detlab.cfg.settings import Settings
from detlab.cfg.yaml_files import write_yaml
from detlab.models.plugins import loaded_plugin_files
from detlab.training.interrupts import how_to_continue, noted_signals
from detlab.training.results import TrainResult, read_result
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import absolute

LOOPBACK = "127.0.0.1"


def launch(settings: Settings, folder: Path, *, resume: bool, started: float) -> TrainResult:
    """Run `detlab train` once for each device that the settings list."""
    count = len(settings.device.split(","))
    settings = settings.model_copy(update={"data": absolute(settings.data)})  # or `.` would be beside the config file
    if settings.threads == "auto":
        settings = settings.model_copy(update={"threads": max(torch.get_num_threads() // count, 1)})
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks say what went wrong
    with tempfile.TemporaryDirectory() as scratch, noted_signals():  # which also undoes the launcher's handlers
        write_yaml(config := Path(scratch, "config.yaml"), settings.model_dump(mode="json"))
        command = ["-m", "detlab", "train", f"--config={config}", f"--out={folder}", f"--launched-at={started}"]
        command += ["--resume"] * resume + [f"--plugin={file}" for file in loaded_plugin_files()]
        rendezvous = {"rdzv_backend": "c10d", "rdzv_endpoint": f"{LOOPBACK}:0", "local_addr": LOOPBACK}
        job = LaunchConfig(1, 1, count, run_id=f"detlab-{os.getpid()}", max_restarts=0, **rendezvous)  # type: ignore[arg-type]
        try:
            elastic_launch(job, sys.executable)(*command)
        except SignalException as error:
            raise StoppedError(f"Stopped. {how_to_continue(folder)}", error.sigval) from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else "failed (see above)"
            raise DetlabError(f"Rank {rank} {how}, so the run ended. {how_to_continue(folder)}") from None
    result = read_result(folder)
    assert result
    return result
