"""`omni slurm --dry-run`. tests/cluster submits to a real SLURM."""

import os
import re
import shlex
import subprocess
from itertools import chain
from pathlib import Path

import pytest

from omni.app.commands import run
from omni.app.slurm.batch_script import BatchJob, batch_script
from omni.app.slurm.cluster import Cluster, read_cluster
from omni.app.slurm.mounts import CACHE_VARIABLES
from omni.modules import OmniError
from tests.datamodules.samples import write


def dry_run(cluster, *options):
    Path("cluster.yaml").write_text(cluster)
    return run(["slurm", "--config", "mmpr.yaml", "--cluster", "cluster.yaml", "--dry-run", *options])


def test_the_script_for_a_full_recipe(capsys):
    cluster = "account: lab\npartition: batch\ntime: 4:00:00\ncontainer_image: team/omni:nightly\nmounts: [/data:/data]"
    options = ["--export", "my model", "--average", "10,20", "--trainer.devices", "8"]
    assert dry_run(cluster, *options) == 1
    assert "--checkpoint.keep null" in capsys.readouterr().err
    assert dry_run(cluster, *options, "--checkpoint.keep", "null") == 0
    script, warnings = capsys.readouterr()
    wanted = "account=lab time=4:00:00 nodes=2 ntasks-per-node=8 gpus-per-node=8 signal=USR1@1800 requeue"
    assert {f"#SBATCH --{option}" for option in wanted.split()} <= set(script.splitlines())
    last = shlex.split(script.splitlines()[-1])
    assert (last[-5:-2], last[-1]) == (["average", "--steps", "10,20"], str(Path("my model").absolute()))
    assert any(word.startswith("--container-mounts=") and word.endswith(",/data:/data") for word in last)
    assert "team/omni:nightly moves" in warnings
    assert [path.name for path in Path().iterdir()] == ["cluster.yaml"]


def test_users_text_stays_text(capsys):
    text = "it's $(touch ran) `touch ran`; $HOME"
    assert dry_run(f'environment: {{NOTE: "{text}"}}', "--trainer.default_root_dir", text) == 0
    srun = 'srun() { printf "%s\\n" "$NOTE" "${@: -1}"; }\n'
    shown = subprocess.run(["bash", "-c", srun + capsys.readouterr().out], capture_output=True, text=True, check=True)
    note, config = shown.stdout.splitlines()
    assert note == Path(config).parents[2].name == text
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("image", "moves"),
    [
        ("team/omni", True),
        ("host:5000/omni:cu13-latest", True),
        ("team/omni:25.12", False),
        ("/images/omni.sqsh", False),
    ],
)
def test_moving_tags(image, moves):
    assert Cluster(container_image=image).has_moving_image() == moves


@pytest.mark.parametrize(
    ("cluster", "complaint"),
    [
        ("partiton: a", "Use partition"),
        ("time: 20", "leaves nothing of the time"),
        ("time: soon", "such as 4:00:00"),
        ("whole_nodes: maybe", "Use true or false"),
        ("{container_image: a.sqsh, environment: {HF_HOME: '../a,b'}}", "comma or a colon"),
        ("mounts: /data", "must be a list"),
        ("environment: {a b: c}", "not the name"),
        ("environment: {Aé: c}", "not the name"),
        ("environment:\n\tA: a", "Indent with spaces"),
        ("account: a\naccount: b", "line 2 repeats `account`"),
        ("environment: {A: a, A: b}", "repeats `A`"),
        ('account: "a\\nb"', "line break"),
    ],
)
def test_a_bad_cluster_file(capsys, cluster, complaint):
    assert dry_run(cluster) == 1
    assert complaint in capsys.readouterr().err


def test_null_leaves_a_setting_as_it_is_by_default():
    assert read_cluster(write("cluster.yaml", "account: null\ntime: ~\nmounts:\n")) == Cluster()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_cluster_file_must_be_utf8(encoding):
    with pytest.raises(OmniError, match="Save the file as UTF-8"):
        read_cluster(write("cluster.yaml", "account: Zürich".encode(encoding)))


def test_a_bad_setting_is_found_before_the_queue(capsys):
    assert dry_run("", "--model.rollout.top_p", "0.9") == 1
    assert "top_p" in capsys.readouterr().err


def directives(script):
    return [shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH")]


def job(**settings):
    folder = Path("run").absolute()
    folder.mkdir(exist_ok=True)
    return BatchJob(run_folder=folder, submission=folder, nodes=2, tasks_per_node=8, uses_gpus=True, **settings)


def execute(script, srun='echo "$*"', **environment):
    """With functions in place of SLURM's commands."""
    functions = f'srun() {{ {srun}; }}\nscontrol() {{ printf "%s\\n" "$@" NodeAddr=127.0.0.1; }}\n'
    environment = {"PATH": os.environ["PATH"], "SLURM_JOB_ID": "7", **environment}
    return subprocess.run(["bash", "-c", functions + script], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["--exclusive", "--mem=0"]),
        ({"whole_nodes": "false"}, []),
        ({"sbatch_options": ["--exclusive", "--mem=0"]}, ["--exclusive", "--mem=0"]),
        ({"sbatch_options": ["--mem-per-gpu=90G"]}, ["--exclusive", "--mem-per-gpu=90G"]),
        ({"sbatch_options": ["--mem-bind=local"]}, ["--exclusive", "--mem=0", "--mem-bind=local"]),
        ({"sbatch_options": ["--exclusive=user"]}, ["--mem=0", "--exclusive=user"]),
        ({"sbatch_options": ["--oversubscribe"]}, ["--oversubscribe"]),
        ({"sbatch_options": ["--mem 9G -q high"]}, ["--exclusive", "--mem=9G", "-qhigh"]),
        ({"sbatch_options": ["-s", '--comment "a b"', "--wckey=a b"]}, ["-s", "--comment=a b", "--wckey=a b"]),
        ({"sbatch_options": ["-s", "--comment=Ann's"]}, ["-s", "--comment=Ann's"]),
    ],
)
def test_a_job_takes_whole_nodes_unless_the_user_decides(settings, expected):
    options = directives(batch_script(Cluster(**settings), job()))
    assert options[options.index("--requeue") + 1 :] == expected


@pytest.mark.parametrize(
    ("settings", "environment", "expected"),
    [
        ({}, {"OMP_NUM_THREADS": "1"}, "--cpus-per-task=12 env OMP_NUM_THREADS=12 "),
        ({}, {"SLURM_CPUS_PER_TASK": "5"}, "--cpus-per-task=5 env OMP_NUM_THREADS=5 "),
        ({"cpus_per_task": "3"}, {}, "--cpus-per-task=3 env OMP_NUM_THREADS=3 "),
        ({"environment": {"OMP_NUM_THREADS": "2"}}, {}, "--cpus-per-task=12 env OMP_NUM_THREADS=2 "),
        ({"sbatch_options": ["--cpus-per-gpu=12"]}, {}, "--wait=120 env OMP_NUM_THREADS=12 "),
    ],
)
def test_each_task_gets_its_share_of_the_cores(settings, environment, expected):
    script = batch_script(Cluster(**settings), job())
    assert expected in execute(script, SLURM_JOB_CPUS_PER_NODE="128(x2),100", **environment).stdout


def test_servers_choose_their_own_threads():
    script = batch_script(Cluster(), job(server_nodes=1, devices_per_server=8))
    shown = execute(
        script + "wait", 'echo "${OMP_NUM_THREADS-} $*"', SLURM_JOB_CPUS_PER_NODE="64", SLURM_JOB_NODELIST="a"
    )
    servers = [line for line in shown.stdout.splitlines() if " serve " in line]
    assert servers and all(line.startswith(" --wait") and not re.search("OMP_|cpus-per", line) for line in servers)
    assert "--cpus-per-task=8 env OMP_NUM_THREADS=8 " in shown.stdout


@pytest.mark.parametrize(
    ("markers", "srun_status", "status", "shown"),
    [
        ("75 0", 137, 75, "requeue"),  # ranks other than the first return as if they had finished
        ("", 75, 75, "requeue"),
        ("130 0", 137, 130, ""),
        ("0", 137, 0, "exported"),
        ("0", 1, 1, ""),
        ("", 137, 137, ""),
    ],
)
def test_a_rank_that_is_killed_on_its_way_out_does_not_change_the_outcome(markers, srun_status, status, shown):
    script = batch_script(Cluster(), job(afterwards=[["export"]]))
    Path("run/status.75").touch()  # of the start before
    fit = f'for marker in {markers}; do touch "$OMNI_STATUS_MARKER.$marker"; done; return {srun_status}'
    result = execute(script, f'if [ "${{@: -1}}" = export ]; then echo exported; else {fit}; fi')
    assert (result.returncode, result.stdout.partition("\n")[0]) == (status, shown)


def test_a_container_sees_the_caches_and_every_local_path(capsys, monkeypatch, tmp_path):
    for name in CACHE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in ("work", "rows", "clips", "rewards", "real", "theirs", "hub/models--a--b/snapshots/1"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("rows/train.csv", "rewards/mine.py", "theirs/val.csv"):
        (tmp_path / name).touch()
    (tmp_path / "work/linked").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{tmp_path}/triton")
    cluster = f"container_image: omni.sqsh\nmounts: ['/data:{tmp_path}/theirs:ro']\n"
    cluster += f"environment: {{HF_HOME: {tmp_path}/hf, TORCH_HOME: /in-the-image/torch, PYTHONPATH: /usr/lib}}"
    options = {
        "--model.name_or_path": f"{tmp_path}/hub/models--a--b/snapshots/1",
        "--data.train": "{a: {path: ../rows/train.csv}, b: linked}",
        "--data.val": f"{tmp_path}/theirs/val.csv",
        "--data.media_roots": f"[{tmp_path}/clips]",
        "--data.rewards": f"[{{name: '{tmp_path}/rewards/mine.py:score'}}]",
        "--data.prompt_template": "{question} " + "and so on " * 50,
        "--trainer.default_root_dir": "run",
    }
    assert dry_run(cluster, *chain(*options.items())) == 0
    words = shlex.split(execute(capsys.readouterr().out).stdout)
    (mounts,) = [word.partition("=")[2].split(",") for word in words if word.startswith("--container-mounts")]
    folders = [
        tmp_path / name for name in ("work", "work/run", "clips", "hf", "hub", "real", "rewards", "rows", "triton")
    ]
    assert mounts == [*(f"{folder}:{folder}" for folder in folders), f"/data:{tmp_path}/theirs:ro"]
    assert f"HF_HOME={tmp_path}/hf" in words


def test_without_hf_home_a_container_gets_the_usual_cache(capsys, monkeypatch, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.delenv("HF_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert dry_run("container_image: omni.sqsh") == 0
    shown = execute(capsys.readouterr().out, 'echo "$HF_HOME $*"').stdout
    assert shown.startswith(f"{cache}/huggingface ") and f",{cache}:{cache}" in shown
