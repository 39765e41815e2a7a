"""`omni slurm --dry-run`. tests/cluster submits to a real SLURM."""

import shlex
import subprocess
from pathlib import Path

import pytest

from omni.app.cluster import Cluster
from omni.app.commands import run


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
    wanted = "account=lab time=4:00:00 nodes=4 ntasks-per-node=8 gpus-per-node=8 signal=USR1@1800 requeue"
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
        ("mounts: /data", "must be a list"),
        ("environment: {a b: c}", "not the name"),
        ('account: "a\\nb"', "line break"),
    ],
)
def test_a_bad_cluster_file(capsys, cluster, complaint):
    assert dry_run(cluster) == 1
    assert complaint in capsys.readouterr().err


def test_a_bad_setting_is_found_before_the_queue(capsys):
    assert dry_run("", "--model.rollout.top_p", "0.9") == 1
    assert "top_p" in capsys.readouterr().err
