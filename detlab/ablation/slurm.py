"""Running a study on a Slurm cluster, as a job array. The queue and the study's folder hold all of the state."""

import hashlib
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from detlab.ablation.arms import data_reader
from detlab.ablation.registrations import Registrations
from detlab.ablation.study import SlurmSettings
from detlab.ablation.study_folder import SLURM
from detlab.ablation.work import Run, Task
from detlab.cfg.units import seconds
from detlab.training.interrupts import noted_signals
from detlab.utils.console import log
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import read_json, write_json

WARNING_SECONDS = 120  # before its time limit, a job is told to save
LONGEST_PAUSE = 30  # seconds between two questions to the queue
USERS_VARIABLES = (  # which say how to reach the cluster and whom to charge, and so must reach sbatch
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"),
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_CONSTRAINT"),
)


def require_slurm() -> Any:
    """Return the module submitit, or raise if it or Slurm's commands are missing."""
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
    def __init__(self, settings: SlurmSettings, study: Path) -> None:
        self.settings, self.folder = settings, study / SLURM
        self.name = f"detlab-{hashlib.sha256(bytes(study)).hexdigest()[:8]}"
        self._ids = read_json(self.folder / "jobs.json", dict[str, str]) or {}  # the last job of each task

    def submit(self, tasks: Sequence[Task]) -> None:
        """Submit the tasks that are neither done nor in the queue."""
        states = self._states()
        missing = [task for task in tasks if self._ids.get(str(task)) not in states and not task.done]
        for task in (task for task in tasks if self._ids.get(str(task)) in states):
            job, share = self._ids[str(task)], f", {task.progress():.0%} done" if isinstance(task, Run) else ""
            log.info(f"{task}: job {job} is {states[job].lower()}{share}.")
        if missing:
            with noted_signals():  # a job that was submitted must also be recorded
                ids = self._submit(missing)
                self._ids |= dict(zip(map(str, missing), ids, strict=True))
                write_json(self.folder / "jobs.json", self._ids)
            log.info(f"Submitted {len(ids)} to Slurm, as job {ids[0].partition('_')[0]}. Logs are in {self.folder}")
        log.info(f"The jobs go on if this command ends. To cancel them: scancel --name {self.name}")

    def wait(self, tasks: Sequence[Task], report: Callable[[], None] = lambda: None) -> None:
        """Wait until none of the tasks is in the queue. One that fails does not stop the others."""
        began = time.monotonic()
        while (left := [task for task in tasks if not task.done]) and self._any_queued(left):
            report()
            time.sleep(min(1 + (time.monotonic() - began) / 20, LONGEST_PAUSE))
        report()
        if failed := [task for task in left if not task.done]:
            job = self._ids.get(str(failed[0]))
            path = self.folder / f"{job}_0_log.err"
            lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
            cause = [line for line in lines if line.strip() and not line.startswith("srun:")][-1:]
            raise DetlabError(
                f"{len(failed)} of the jobs ended unfinished. The first is {job}, for {failed[0]}: "
                f"{cause[0] if cause else 'it was cancelled, or its node cannot write to the study folder'} "
                f"(see {path}). The same command submits them again."
            )

    def _any_queued(self, tasks: Sequence[Task]) -> bool:
        return not self._states().keys().isdisjoint(self._ids.get(str(task)) for task in tasks)

    def _states(self) -> dict[str, str]:
        """Return the state of each queued job. squeue works on every cluster, which sacct does not."""
        lines = _slurm_command("squeue", "--noheader", "--all", "--array", "--name", self.name, "--format", "%i %T")
        return dict(line.split() for line in lines.splitlines())

    def _plain_folder(self) -> Path:
        """Return the jobs' folder, or a link to it if Slurm or submitit would take part of its path for a pattern."""
        parent = next(path for path in (self.folder, *self.folder.parents) if not re.search(r"[%\\'\"\n]", str(path)))
        if parent == self.folder:
            return parent
        self.folder.mkdir(exist_ok=True)
        link = parent / f".{self.name}"
        if link.resolve() != self.folder.resolve():
            link.symlink_to(self.folder)
        return link

    def _submit(self, tasks: Sequence[Task]) -> list[str]:
        submitit, settings = require_slurm(), self.settings
        options = {name: value for name, value in settings.options.items() if value is not False}
        executor = submitit.SlurmExecutor(self._plain_folder())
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
            additional_parameters={"signal": f"TERM@{WARNING_SECONDS}", "requeue": True, **options},
        )
        registrations, device = Registrations.of_this_process(), "cuda" if settings.gpus else "cpu"
        kept = {name: os.environ[name] for name in USERS_VARIABLES if name in os.environ}
        try:
            with submitit.helpers.clean_env():  # inside a job, its variables would pass for options of the new ones
                os.environ.update(kept)
                jobs = executor.submit_array([_Job(task, device, registrations) for task in tasks])
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(str(error).split())
            raise DetlabError(f"Slurm refused the jobs: {reason}. Change `slurm` in the study file.") from error
        return [job.job_id for job in jobs]


class _Job:
    """The callable that carries out one task on a compute node."""

    def __init__(self, task: Task, device: str, registrations: Registrations) -> None:
        self.name, self.device, self.registrations = str(task), device, registrations
        self.task = cloudpickle.dumps(task)  # it may hold a target's timer, which needs its plug-in loaded first

    def __call__(self) -> None:
        """SIGTERM comes before the time limit, with pre-emption and with scancel. The trainer saves when it does."""
        try:
            signal.signal(signal.SIGTERM, _stop)
            self.registrations.install()
            cloudpickle.loads(self.task).carry_out(data_reader(), self.device)
        except StoppedError:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            job = os.environ["SLURM_JOB_ID"]
            if index := os.environ.get("SLURM_ARRAY_TASK_ID"):  # the last task's own id stands for the whole array
                job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
            if _slurm_command("squeue", "--noheader", "--jobs", job, "--format", "%T").strip() == "RUNNING":
                _slurm_command(
                    "scontrol", "requeue", job
                )  # in any other state, Slurm has cancelled or requeued it already
            raise SystemExit(f"Stopped by a signal: {self.name}") from None


def _stop(number: int, frame: object) -> NoReturn:
    raise StoppedError("Stopped.", number)


def _slurm_command(*command: str) -> str:
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise DetlabError(f"`{command[0]}` failed: {answer.stderr.strip()}. Give the same command when Slurm answers.")
    return answer.stdout
