"""Running a study on a Slurm cluster, as a job array. The queue and the study's folder hold all of the state."""

import hashlib
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from detlab.ablation.arms import data_reader
from detlab.ablation.registrations import Registrations
from detlab.ablation.study import Slurm
from detlab.ablation.work import Run, Work
from detlab.cfg.units import seconds
from detlab.training.interrupts import noted_signals
from detlab.utils.console import log
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import read_json, write_json

WARNING_SECONDS = 120  # before its time limit, a job is told to save
LONGEST_PAUSE = 30  # seconds between two questions to the queue


def require_slurm() -> Any:
    """submitit, if it and Slurm's commands are here."""
    for command in ("sbatch", "srun", "squeue"):
        if not shutil.which(command):
            raise DetlabError(
                f"--executor slurm needs Slurm's `{command}`, which is not on the PATH. "
                "Run this on a login node of the cluster, or give --executor local."
            )
    try:
        import submitit
    except ImportError as error:
        raise DetlabError("submitit is not installed. Run: pip install 'detlab[slurm]'") from error
    return submitit


class Cluster:
    def __init__(self, settings: Slurm, study: Path) -> None:
        self.settings, self.folder = settings, study / "slurm"
        self.name = f"detlab-{hashlib.sha256(bytes(study)).hexdigest()[:8]}"
        self._ids = read_json(self.folder / "jobs.json", dict[str, str]) or {}  # the last job of each piece of work

    def submit(self, pieces: Sequence[Work]) -> None:
        """Those that are neither done nor in the queue."""
        states = self._states()
        missing = [work for work in pieces if self._ids.get(str(work)) not in states and not work.done]
        for work in (work for work in pieces if self._ids.get(str(work)) in states):
            job, share = self._ids[str(work)], f", {work.progress():.0%} done" if isinstance(work, Run) else ""
            log.info(f"{work}: job {job} is {states[job].lower()}{share}.")
        if missing:
            with noted_signals():  # a job that was submitted must also be recorded
                ids = self._submit(missing)
                self._ids |= dict(zip(map(str, missing), ids, strict=True))
                write_json(self.folder / "jobs.json", self._ids)
            log.info(f"Submitted {len(ids)} to Slurm, as job {ids[0].partition('_')[0]}. Logs are in {self.folder}")
        log.info(f"The jobs go on if this command ends. To cancel them: scancel --name {self.name}")

    def wait(self, pieces: Sequence[Work], look: Callable[[], None] = lambda: None) -> None:
        """Until none of them is in the queue. One that fails does not stop the others."""
        began = time.monotonic()
        while (left := [work for work in pieces if not work.done]) and self._any_queued(left):
            look()
            time.sleep(min(1 + (time.monotonic() - began) / 20, LONGEST_PAUSE))
        look()
        if failed := [work for work in left if not work.done]:
            job = self._ids.get(str(failed[0]))
            path = self.folder / f"{job}_0_log.err"
            lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
            cause = [line for line in lines if line.strip() and not line.startswith("srun:")][-1:]
            raise DetlabError(
                f"{len(failed)} of the jobs ended unfinished. The first is {job}, for {failed[0]}: "
                f"{cause[0] if cause else 'it was cancelled, or its node cannot write to the study folder'} "
                f"(see {path}). The same command submits them again."
            )

    def _any_queued(self, pieces: Sequence[Work]) -> bool:
        return not self._states().keys().isdisjoint(self._ids.get(str(work)) for work in pieces)

    def _states(self) -> dict[str, str]:
        """By job. squeue works on every cluster, which sacct does not."""
        lines = _ask("squeue", "--noheader", "--all", "--array", "--name", self.name, "--format", "%i %T")
        return dict(line.split() for line in lines.splitlines())

    def _submit(self, pieces: Sequence[Work]) -> list[str]:
        submitit, settings = require_slurm(), self.settings
        executor = submitit.SlurmExecutor(self.folder)
        executor.update_parameters(
            job_name=self.name,
            partition=settings.partition,
            account=settings.account,
            time=math.ceil(seconds(settings.time) / 60),
            gres="gpu:1" if settings.gpus else None,
            cpus_per_task=settings.cpus,
            mem=settings.memory,
            array_parallelism=settings.parallel,
            setup=list(settings.setup),
            srun_args=["--cpus-per-task", str(settings.cpus)],  # which srun does not inherit in every version
            wckey=None,
            additional_parameters={"signal": f"TERM@{WARNING_SECONDS}", "requeue": True, **settings.options},
        )
        registrations, device = Registrations.of_this_process(), "cuda" if settings.gpus else "cpu"
        try:
            jobs = executor.submit_array([_Job(work, device, registrations) for work in pieces])
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).split())
            raise DetlabError(f"Slurm refused the jobs: {reason}. Change `slurm` in the study file.") from error
        return [job.job_id for job in jobs]


class _Job:
    """What runs on the node."""

    def __init__(self, work: Work, device: str, registrations: Registrations) -> None:
        self.work, self.device, self.registrations = work, device, registrations

    def __call__(self) -> None:
        """SIGTERM comes before the time limit, with pre-emption and with scancel. The trainer saves when it does."""
        try:
            signal.signal(signal.SIGTERM, _stop)
            self.registrations.install()
            self.work.carry_out(data_reader(), self.device)
        except StoppedError:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            job = os.environ["SLURM_JOB_ID"]
            if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # the last task's own id stands for the whole array
                job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
            if _ask("squeue", "--noheader", "--jobs", job, "--format", "%T").strip() == "RUNNING":
                _ask("scontrol", "requeue", job)  # in any other state, Slurm has cancelled or requeued it already
            raise SystemExit(f"Stopped by a signal: {self.work}") from None


def _stop(number: int, frame: object) -> NoReturn:
    raise StoppedError("Stopped.", number)


def _ask(*command: str) -> str:
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise DetlabError(f"`{command[0]}` failed: {answer.stderr.strip()}. Give the same command when Slurm answers.")
    return answer.stdout
