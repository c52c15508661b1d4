"""Running a study on this machine: a long-lived worker process for each core, or a few for each GPU."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, suppress
from typing import Self

import loky
import psutil
import torch

from detlab.ablation.arms import Reader, data_reader
from detlab.ablation.registrations import Registrations
from detlab.ablation.study_folder import LOG
from detlab.ablation.work import Run
from detlab.data.pool import pool_bytes
from detlab.data.sampler import Sampler
from detlab.training.interrupts import noted_signals
from detlab.training.memory import bytes_per_image
from detlab.training.plan import Plan
from detlab.utils.console import console, log
from detlab.utils.devices import cache_budget, choose_device, free_memory
from detlab.utils.errors import DetlabError, StoppedError

RUNS_ON_A_GPU = 12  # a small run spends most of its time on the host: starting, capturing and validating
MOST_JOBS = 1024
MOST_THREADS = 8  # that speed up one run
PROCESS_BYTES = 2**30  # what a worker takes before it holds any data
CUDA_PROCESS_BYTES = 5 * 2**29  # of the host's memory
HOST = torch.device("cpu")

_read = data_reader()  # a worker's own


def default_threads(runs: int) -> int:
    """Return one, unless that would leave cores idle: runs side by side are faster than threads within a run."""
    return min(max(loky.cpu_count() // runs, 1), MOST_THREADS)


def places(plans: Sequence[Plan], device: str, jobs: int | None) -> list[str]:
    """Return the device of each worker. `device` is as the user gave it, and `auto` or `cuda` means every GPU."""
    devices = [choose_device(name) for name in device.split(",")]
    if devices[0].type == "cuda" and device.lower() in ("auto", "cuda", "gpu"):
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if jobs is None:
        fitting = min(map(free_memory, devices)) // max(map(_bytes_needed, plans))
        jobs = min(loky.cpu_count() // plans[0].settings.threads, fitting * len(devices))
        if devices[0].type == "cuda":
            jobs = min(jobs, RUNS_ON_A_GPU * len(devices), free_memory(HOST) // max(map(_host_bytes_needed, plans)))
        jobs = max(jobs, len(devices))
    return [str(devices[index % len(devices)]) for index in range(jobs)]


def full_speed_runs(devices: Sequence[str], threads: int) -> int:
    """Return how many runs can go on at once without slowing each other."""
    return min(len(devices), max(loky.cpu_count() // threads, 1)) if devices[0] == "cpu" else len(set(devices))


class WorkerKilledError(DetlabError):
    def __init__(self, run: Run) -> None:
        super().__init__(
            f"The process that trained {run} was killed, most likely for lack of memory (see {run.folder / LOG}). "
            "Give the same command with fewer --jobs to continue."
        )
        self.run = run


class Workers(ExitStack):
    """Carries out runs, one at a time on each of `devices`. A process starts when first needed, and then stays."""

    def __init__(self, devices: Sequence[str], read: Reader) -> None:
        super().__init__()
        self.devices, self._read = list(devices), read
        self._started: list[_Worker] = []

    def carry_out(self, runs: Sequence[Run], show: Callable[[], None]) -> None:
        """Carry out `runs` in order. `show` is called now and then."""
        if len(needed := self.devices[: len(runs)]) > max(len(self._started), 1):
            try:
                registrations = Registrations.of_this_process()
            except DetlabError as error:
                log.warning(f"{error} Until then, the runs take turns in this process.")
                del self.devices[1:]
            else:
                for device in needed[len(self._started) :]:
                    self._started.append(self.enter_context(_Worker(device, runs[0].settings.threads, registrations)))
        if self._started:
            _share_out(list(runs), list(self._started), show)
            return
        for run in runs:
            run.carry_out(self._read, self.devices[0])
            show()


def _share_out(waiting: list[Run], idle: list["_Worker"], show: Callable[[], None]) -> None:
    """After a signal or a failure, the runs under way save and stop."""
    running: dict[Future[None], tuple[_Worker, Run]] = {}
    failure: BaseException | None = None
    with noted_signals() as signals:
        while running or (waiting and not (signals or failure)):
            if signals or failure:
                for worker, run in running.values():
                    if worker.stop():
                        log.info(f"Stopping {run}.")
            ready = [run for run in waiting if not run.first or run.first.done]
            while idle and ready and not (signals or failure):
                worker, run = idle.pop(0), ready.pop(0)
                waiting.remove(run)
                running[worker.submit(run)] = worker, run
            for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                worker, run = running.pop(future)
                idle.append(worker)
                if (error := future.exception()) and not (signals or failure):
                    log.info(f"{run} failed.")
                    failure = WorkerKilledError(run) if isinstance(error, BrokenExecutor) else error
            show()
    if signals:
        raise StoppedError("Stopped.", signals[0])
    if failure:
        raise failure


class _Worker:
    """A pool of one process, so that its end harms no other worker. Unlike `multiprocessing`, loky does not run the
    user's script again in it."""

    def __init__(self, device: str, threads: int, registrations: Registrations) -> None:
        self.device = device
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), str(threads))
        limits |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}  # reuse freed memory
        limits["LOKY_MAX_MEMORY_LEAK_SIZE"] = "4e9"  # by its default of 300 MB, one run's images would count as a leak
        self._pool = loky.ProcessPoolExecutor(1, initializer=_start, initargs=(os.getpid(), registrations), env=limits)
        self._pid: Future[int] | None = None

    def submit(self, run: Run) -> Future[None]:
        self._pid = self._pool.submit(os.getpid)  # loky replaces a process whose memory has grown
        return self._pool.submit(_work, run, self.device)

    def stop(self) -> bool:
        """Ask the run to save and stop. Return whether this call did so: a process must start first."""
        if not (self._pid and self._pid.done()) or self._pid.exception():
            return False
        with suppress(ProcessLookupError):
            os.kill(self._pid.result(), signal.SIGTERM)
        self._pid = None
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(kill_workers=True)


def _start(parent: int, registrations: Registrations) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # between runs; the parent passes Ctrl-C on
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    console.quiet = True  # the parent draws the progress
    registrations.install()


def _end_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _work(run: Run, device: str) -> None:
    run.carry_out(_read, device)


def _samples(plan: Plan) -> int:
    return len(Sampler(plan.data.splits["train"], plan.settings.tile))


def _bytes_needed(plan: Plan) -> int:
    settings, imgsz = plan.settings, plan.settings.imgsz
    images = pool_bytes(_samples(plan), imgsz)
    step = 2 * settings.batch * bytes_per_image(plan.model, imgsz, settings.amp)
    return PROCESS_BYTES + step + min(images, cache_budget(plan.device))


def _host_bytes_needed(plan: Plan) -> int:
    """A GPU's images pass through the host's memory, or are cached there."""
    return CUDA_PROCESS_BYTES + min(pool_bytes(_samples(plan), plan.settings.imgsz), cache_budget(HOST))
