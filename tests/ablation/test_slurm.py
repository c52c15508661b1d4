"""Studies on a real Slurm of one node, which listens on loopback for as long as these tests run."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import time

import pytest

import detlab
from detlab.cli.main import main
from detlab.utils.errors import DetlabError

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES
"""

# In the first life of one job, this has Slurm send the signal of a time limit, in the middle of the run.
PLUGIN = """
import os, subprocess, time, detlab

calls = []

@detlab.register_activation("halved")
def halved(x):
    if os.environ.get("SLURM_ARRAY_TASK_ID") == "2" and not os.environ.get("SLURM_RESTART_COUNT"):
        calls.extend([1] * (x.requires_grad and len(x) == 8))
        if len(calls) == 25:
            subprocess.run(["scancel", "--signal=TERM", os.environ["SLURM_ARRAY_JOB_ID"] + "_2"], check=True)
            time.sleep(3)
    return x / 2
"""
JOB = {"gpus": 0, "cpus": 1, "time": "10m", "partition": "main"}


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("submitit")
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm is not installed")
    folder, daemons = tmp_path_factory.mktemp("slurm"), []
    text = CONFIGURATION.format(ports=(free_port(), free_port()), user=getpass.getuser(), folder=folder)
    (folder / "slurm.conf").write_text(text)
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
                daemons.append(subprocess.Popen(command, stdout=log, stderr=log))
            wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle")
            yield
            ask("scancel", "--partition=main")
            wait_until(lambda: not ask("squeue", "--noheader"))
        finally:
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


@pytest.mark.slow
def test_an_interrupted_study_on_slurm_equals_the_local_one(cluster, small, tmp_path, capsys):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    settings = {key: str(value) for key, value in small.items() if key != "draws"} | {"epochs": 10}
    study = {"settings": settings, "acts": ["silu", "halved"], "seeds": 2, "plugins": ["plugin.py"], "slurm": JOB}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    out = tmp_path / "on the cluster"

    command = ["ablate", str(tmp_path / "study.yaml"), "--executor", "slurm", "--out", str(out)]
    assert main([*command, "--detach"]) == 0
    assert "0 of 4 runs have finished" in capsys.readouterr().out
    first = json.loads((out / "slurm/jobs.json").read_text())
    ask("scancel", first["halved, seed 1"])
    wait_until(lambda: first["halved, seed 1"] not in ask("squeue", "--noheader", "--array", "--format=%i").split())

    result = detlab.ablate(out=out)
    second = json.loads((out / "slurm/jobs.json").read_text())
    assert [work for work in first if first[work] != second[work]] == ["halved, seed 1"]
    assert "Resuming after step" in (out / "runs/halved/seed0/train.log").read_text()

    at_home = detlab.ablate(tmp_path / "study.yaml", out=tmp_path / "local", jobs=1)
    assert result.arms == at_home.arms
    assert result.arms[1].interval[0] < result.arms[1].interval[1]
    assert [arm.layers for arm in result.details.values()] == [arm.layers for arm in at_home.details.values()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partition": "nowhere"}, "Slurm refused the jobs: .*nowhere"),
        ({"setup": ["echo no such module >&2", "exit 1"]}, "jobs ended unfinished.*no such module"),
    ],
)
@pytest.mark.slow
def test_refused_and_failed_jobs_are_explained(changes, message, cluster, small, tmp_path):
    with pytest.raises(DetlabError, match=message):
        detlab.ablate(acts=["silu", "relu"], seeds=1, executor="slurm", slurm=JOB | changes, out=tmp_path, **small)


@pytest.mark.slow
def test_a_study_in_an_awkward_folder_is_submitted_from_inside_a_job(cluster, small, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPU_BIND", "quiet,mask_cpu:0x100000")
    (tmp_path / "study.yaml").write_text(
        "acts: [silu, relu]\nseeds: 1\nslurm:\n  gpus: 0\n  cpus: 1\n  time: 12:00:00\n  options: {no-kill: true}\n"
        f"  setup: ['echo ${{SLURM_CPU_BIND:-clean}} $(squeue -h -j $SLURM_JOB_ID -o %l | head -1) >{tmp_path}/seen']\n"
    )
    out = tmp_path / "100%j/Ann's lr 5%a"
    result = detlab.ablate(tmp_path / "study.yaml", executor="slurm", out=out, **small)
    assert [len(arm.runs) for arm in result.arms] == [1, 1]
    assert len(json.loads((out / "slurm/jobs.json").read_text())) == len(list(out.glob("slurm/*.err"))) == 3
    assert (tmp_path / "seen").read_text() == "clean 12:00:00\n"
    assert "SLURM_CPU_BIND" in os.environ


def test_a_missing_sbatch_is_named(small, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "PATH", str(tmp_path))
    with pytest.raises(DetlabError, match=r"`sbatch`.*--executor local"):
        detlab.ablate(acts=["silu", "relu"], executor="slurm", out=tmp_path, **small)
