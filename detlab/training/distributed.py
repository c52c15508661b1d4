"""One run on several devices: starting its ranks for `--device 0,1`, and BatchNorm over all of them."""

import logging
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from detlab.cfg.settings import Settings
from detlab.cfg.yaml_files import write_yaml
from detlab.models.plugins import loaded_plugin_files
from detlab.training.interrupts import how_to_continue, noted_signals
from detlab.training.results import TrainResult, read_result
from detlab.utils import ranks
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import absolute
from detlab.utils.threads import free_cores

LOOPBACK = "127.0.0.1"


def launch(settings: Settings, folder: Path, *, resume: bool, started: float) -> TrainResult:
    """Run `detlab train` once for each device that the settings list, through torchrun's launcher."""
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    count = len(settings.device.split(","))
    settings = settings.model_copy(update={"data": absolute(settings.data)})  # or `.` would be beside the config file
    if settings.threads == "auto":
        settings = settings.model_copy(update={"threads": max(min(torch.get_num_threads(), free_cores()) // count, 1)})
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks say what went wrong
    with tempfile.TemporaryDirectory() as scratch, noted_signals():  # which also undoes the launcher's handlers
        write_yaml(config := Path(scratch, "config.yaml"), settings.model_dump(mode="json"))
        command = ["-m", "detlab", "train", f"--config={config}", f"--out={folder}", f"--launched-at={started}"]
        command += [f"--plugin={file}" for file in loaded_plugin_files()]
        if resume:
            command.append("--resume")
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


def synchronise_batch_norm(norm: nn.BatchNorm2d) -> None:
    """Make `norm` use the statistics of the whole batch. Unlike torch's SyncBatchNorm, this also runs on CPUs."""
    norm.forward = partial(_normalise_over_ranks, norm)  # type: ignore[method-assign]


def _normalise_over_ranks(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x.float(), dim=(0, 2, 3), correction=0)
    mean, square = _MeanOverRanks.apply(torch.stack([mean, variance + mean.square()]))  # ranks have equal batches
    variance, count = (square - mean.square()).clamp(min=0), x[:, 0].numel() * ranks.count()
    if norm.running_mean is not None and norm.running_var is not None and norm.momentum:
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(variance.detach() * count / (count - 1), norm.momentum)
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - mean * scale
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: Tensor) -> Tensor:
        return ranks.mean(tensor.clone())

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return ranks.mean(gradient.clone())
