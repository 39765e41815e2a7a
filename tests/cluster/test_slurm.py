"""Real SLURM, with two nodes on loopback. `make test-cluster` runs this in a network namespace of its own."""

import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.slurm import batch_script
from tests.helpers import OMNI, read_jsonl

CONFIGURATION = """
ClusterName=omni
SlurmUser=root
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={state}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={state}/controller
SlurmctldPidFile={state}/controller.pid
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
MpiDefault=none
KillWait=5
NodeName=node[1-2] NodeHostname={host},{host} NodeAddr=127.0.0.1,127.0.0.1 Port=17001-17002 CPUs=6 RealMemory=8000
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=work Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""
# A job does not inherit PYTHONPATH, through which the tests' processes start faster.
ENVIRONMENT = f"environment: {{OMP_NUM_THREADS: 1, PYTHONPATH: '{os.environ['PYTHONPATH']}'}}"


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def wait_for(condition, what, seconds=420):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        logs = "".join(path.read_text() for path in Path().rglob("*.log")) if time.monotonic() > deadline else None
        assert logs is None, f"still waiting for {what}\n{logs}"
        time.sleep(0.2)
    return result


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == [], (
        "use `make test-cluster`"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)  # else the resolver sees no IPv4
    state = tmp_path_factory.mktemp("slurm")
    (state / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname().split(".")[0], state=state))
    os.environ["SLURM_CONF"] = str(state / "slurm.conf")
    subprocess.run(["mungekey", "--create", "--keyfile", state / "munge.key"], check=True)
    munge = ["munged", "--foreground", "--force", f"--socket={state}/munge.socket"]
    daemons = [subprocess.Popen([*munge, *(f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "seed"))])]
    try:
        wait_for((state / "munge.socket").exists, "munge", 30)
        daemons.append(subprocess.Popen(["slurmctld", "-D", "-c"]))
        daemons += [subprocess.Popen(["slurmd", "-D", "-N", node]) for node in ("node1", "node2")]
        wait_for(lambda: output("sinfo", "--noheader", "--states=idle", "--format=%D").strip() == "2", "the nodes", 60)
        yield
    finally:
        output("scancel", "--partition=work")
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(30)


def test_a_job_that_is_preempted_and_then_runs_out_of_time_resumes_twice_and_exports(slurm, capsys):
    Path("cluster.yaml").write_text(f"partition: work\ntime: 1:00:00\n{ENVIRONMENT}")
    folder = Path("it's my run")
    options = "--config tiny.yaml --cluster cluster.yaml --export out --trainer.accelerator cpu --trainer.num_nodes 2"
    options += " --trainer.strategy fsdp --trainer.max_steps 20 --checkpoint.every_n_steps 100"
    assert run(["slurm", *options.split(), "--trainer.default_root_dir", str(folder)]) == 0
    job, log = re.search(r"job (\d+)\. Its log is (.*)", capsys.readouterr().out).groups()

    def state():
        return re.search(r"JobState=(\w+)", output("scontrol", "show", "job", job))[1]

    def reach_step(step):
        wait_for(lambda: (folder / f"rollouts/train-{step:06d}.jsonl").exists() or state() == "FAILED", f"step {step}")

    reach_step(2)
    subprocess.run(["sbatch", "--partition=urgent", "--nodes=2", "--output=urgent.out", "--wrap=true"], check=True)
    preempted = wait_for(lambda: re.search(r"Stopped at step (\d+) for SIGTERM", Path(log).read_text()), "a save")[1]
    reach_step(int(preempted) + 1)
    subprocess.run(["scancel", "--signal=USR1", job], check=True)  # as SLURM does ahead of the time limit
    wait_for(lambda: state() in ("COMPLETED", "FAILED"), "the job's end")

    text = Path(log).read_text()
    assert state() == "COMPLETED", text
    assert "Restarts=2" in output("scontrol", "show", "job", job)
    stopped = re.search(r"Stopped at step (\d+) for SIGUSR1", text)[1]
    assert all(f"from step {step}\n" in text for step in (preempted, stopped))
    assert Path("urgent.out").exists()
    assert [r["step"] for r in read_jsonl(folder / "metrics.jsonl") if "train/loss" in r] == list(range(1, 21))
    assert not (folder / "metrics.superseded.jsonl").exists()
    assert Path("out/model.safetensors").exists()


def test_a_job_splits_its_nodes_between_a_server_and_the_trainer(slurm, capsys):
    Path("cluster.yaml").write_text(ENVIRONMENT)
    options = "--config tiny.yaml --cluster cluster.yaml --trainer.accelerator cpu --trainer.default_root_dir run"
    options += " --model.engine server --model.server.nodes 1 --trainer.max_steps 2 --data.val_fraction 0"
    assert run(["slurm", *options.split()]) == 0
    job, log = re.search(r"job (\d+)\. Its log is (.*)", capsys.readouterr().out).groups()
    ended = wait_for(
        lambda: re.search(r"JobState=(COMPLETED|FAILED)", output("scontrol", "show", "job", job)), "the end"
    )
    assert ended[1] == "COMPLETED", Path(log).read_text()
    errors = [record["train/token_mult_prob_error"] for record in read_jsonl("run/metrics.jsonl")]
    assert len(errors) == 2 and max(errors) < 1.001


def run_stand_in(capsys, task, cluster=""):
    """Runs a job of two tasks on one node with a script in place of Python. Returns SLURM's record and the log."""
    Path("task").write_text(f"#!/bin/bash\n{task}\n")
    Path("task").chmod(0o755)
    Path("cluster.yaml").write_text(f"python: {Path('task').absolute()}\n{cluster}")
    options = "--config tiny.yaml --cluster cluster.yaml --trainer.accelerator cpu --trainer.devices 2"
    assert run(["slurm", *options.split()]) == 0
    job, log = re.search(r"job (\d+)\. Its log is (.*)", capsys.readouterr().out).groups()
    wait_for(lambda: re.search(r"JobState=(COMPLETED|FAILED)", output("scontrol", "show", "job", job)), "the end")
    record = output("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in record, Path(log).read_text()
    return record, Path(log).read_text()


@pytest.mark.parametrize(
    ("cluster", "cores", "allocation"),
    [
        ("", 3, "cpu=6,mem=8000M"),
        ("whole_nodes: false", 1, "cpu=2,mem=200M"),
        ("sbatch_options: [--mem-per-cpu=200M, --cpus-per-task=2]", 2, "cpu=6,mem=1200M"),
    ],
    ids=["default", "turned off", "own options"],
)
def test_a_job_gets_whole_nodes_and_each_task_its_share(slurm, capsys, cluster, cores, allocation):
    record, log = run_stand_in(capsys, 'echo "cores $SLURM_CPUS_PER_TASK, threads $OMP_NUM_THREADS"', cluster)
    assert f"TRES={allocation}," in record
    assert log.splitlines() == [f"cores {cores}, threads {cores}"] * 2


@pytest.mark.parametrize(("status", "restarts"), [(75, 1), (0, 0)], ids=["saved", "finished"])
def test_the_outcome_holds_although_srun_has_killed_a_slow_rank(slurm, capsys, monkeypatch, status, restarts):
    monkeypatch.setattr(batch_script, "_EXIT_SECONDS", 1)
    task = """
    if [ -n "${SLURM_RESTART_COUNT-}" ]; then exit 0; fi
    if [ "$SLURM_PROCID" = 0 ]; then touch "$OMNI_STATUS_MARKER.$STATUS"; exec sleep 600; fi
    """
    record, log = run_stand_in(capsys, task, f"environment: {{STATUS: {status}}}")
    assert f"Restarts={restarts}" in record and "Killed" in log


def test_the_doctor_checks_an_allocation(slurm):
    srun = ["srun", "--nodes=2", "--ntasks-per-node=1"]
    result = subprocess.run(
        [*srun, OMNI, "doctor", "--only", "collective"], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(re.findall(r"task (\d): ok +collective +2 gloo ranks on 2 nodes", result.stdout)) == ["0", "1"]
