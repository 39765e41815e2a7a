"""Rollouts from a real `vllm serve` on loopback: in step, ahead of the trainer, and with the server killed."""

import os
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.modules import GRPO, build_tiny_omni
from omni.modules.distributed.ranks import Ranks
from omni.modules.engines.server.client import Client, ServerLost
from omni.modules.engines.server.engine import ServerEngine
from omni.modules.settings.rollout import ServerSettings
from tests import processes
from tests.helpers import disagreement, encode, load_policy, perturb, question, read_jsonl
from tests.modules.engines.sampling_checks import assert_filters_as_in_torch, assert_stop_strings_end_rollouts
from tests.modules.engines.test_vllm_engine import assert_rollouts_follow_their_own_seeds
from tests.modules.rollout.episodes.playing import PLAYS

pytestmark = pytest.mark.vllm

TOKEN = "made up for this test"
SMALL = "--config tiny.yaml --model.rollout.max_new_tokens 4"
# The guard keeps its shipped limit. It counts how far the policy has moved since a rollout, and at tiny.yaml's own
# learning rate one step moves the probabilities by up to half. At this one it is about a tenth.
AHEAD = "--model.rollout.max_age 1 --model.loss.importance_correction true --model.optimizer.learning_rate 5e-4"
# As under tensor parallelism, the worker is then a process of its own.
WORKER_APART = '--model.vllm.engine_kwargs {"distributed_executor_backend":"mp"}'


def serve(options):
    os.setsid()
    return run(f"serve {SMALL} {options}".split())


class Server:
    def __init__(self):
        self.port = processes.reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self, options=""):
        (self.process,) = processes.start(serve, f"--port {self.port} {options}")

    def titles(self):
        """Of the processes that vLLM has started."""
        titles = (child.cmdline()[0] for child in psutil.Process(self.process.pid).children(recursive=True))
        return sorted(title for title in titles if title.startswith("VLLM::"))

    def kill(self):
        if self.process.is_alive():
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.join()

    def end(self):
        """As the trainer ends a server that no refit can mend."""
        with closing(Client(60)) as client, pytest.raises(ServerLost):
            client.on_all([self.url], "collective_rpc", {"method": "omni_exit"})
        self.process.join(60)
        assert not self.process.is_alive()

    def options(self, more, folder="run"):
        return (
            f"fit {SMALL} --model.engine server --model.server.urls [{self.url}] --model.server.start_timeout 400 "
            f"--data.max_val_prompts 4 --log.train_groups 8 --trainer.default_root_dir {folder} {more}"
        )

    def fit(self, *arguments):
        return run(self.options(*arguments).split())


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMNI_SERVER_TOKEN", TOKEN)
        started = Server()
        yield started
        started.kill()


def steps(folder="run"):
    return [record for record in read_jsonl(f"{folder}/metrics.jsonl") if "train/loss" in record]


def groups(folder="run"):
    return [group for file in sorted(Path(folder).glob("rollouts/train-*")) for group in read_jsonl(file)]


def prompts_of_a_plain_run(count):
    options = f"fit {SMALL} --data.max_val_prompts 4 --log.train_groups 8 --model.rollout.group_size 2"
    assert run(f"{options} --trainer.max_steps {count} --trainer.default_root_dir plain".split()) == 0
    return [group["id"] for group in groups("plain")]


@pytest.mark.slow
def test_a_server_agrees_with_two_sharded_ranks_after_updates(server):
    more = "--trainer.max_steps 3 --model.optimizer.learning_rate 0.01 --trainer.devices 2 --trainer.strategy fsdp"
    assert processes.omni(server.options(more), ranks=2) == 0
    assert [record["step"] for record in steps()] == [1, 2, 3]
    assert all(r["train/grad_norm"] > 0 and r["train/token_mult_prob_error"] < 1.001 for r in steps())
    assert not Path("run/server-weights").exists()


@pytest.mark.slow
def test_a_server_follows_the_trainer_that_has_its_token_and_refuses_all_others(server):
    assert server.fit("--trainer.max_steps 2 --model.optimizer.learning_rate 0.01") == 0
    assert [record["step"] for record in steps()] == [1, 2]
    assert all(r["train/grad_norm"] > 0 and r["train/token_mult_prob_error"] < 1.001 for r in steps())
    assert server.titles() == ["VLLM::EngineCore"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for route in ("collective_rpc", "pause", "update_weights", "v1/completions"):
        for headers in ({}, {"Authorization": "Bearer another"}):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                direct.open(urllib.request.Request(f"{server.url}/{route}", b"{}", headers), timeout=60)


@pytest.mark.slow
def test_two_sharded_ranks_play_episodes_whose_first_turns_ran_ahead(server):
    more = f"{PLAYS} {AHEAD} --data.prompts_per_step 4 --model.rollout.group_size 4 --trainer.max_steps 2"
    assert processes.omni(server.options(f"{more} --trainer.devices 2 --trainer.strategy fsdp"), ranks=2) == 0
    assert [(record["train/rollout_age"], record["train/turns"] > 1) for record in steps()] == [(0, True), (1, True)]
    assert steps()[0]["train/token_mult_prob_error"] < 1.001
    last = [rollout for group in read_jsonl("run/rollouts/train-000002.jsonl") for rollout in group["rollouts"]]
    resumed = [
        (each["policy_version"], each["resumptions"][0]["policy_version"]) for each in last if "resumptions" in each
    ]
    assert set(resumed) == {(0, 1)}


@pytest.mark.slow
def test_the_asynchronous_video_recipe_runs_under_tiny(server):
    options = server.options("--trainer.max_steps 2 --data.prompts_per_step 2")
    assert run(["fit", "--config", "video-async.yaml", *options.split()[1:]]) == 0
    assert [record["train/rollout_age"] for record in steps()] == [0, 1]
    assert steps()[0]["train/token_mult_prob_error"] < 1.001


@pytest.mark.parametrize("images", [0, 1])
@pytest.mark.slow
def test_a_prompt_seen_before_a_refit_is_not_served_from_the_old_cache(server, images):
    """A refit keeps the caches. The embeddings stay as they are here, so that the prompt has the same key."""
    policy = load_policy("builtin:tiny-omni", context_length=2048)
    encoded = encode(policy, question(images, text="Why? " * 120))
    settings = ServerSettings(urls=[server.url], start_timeout=400)
    with closing(ServerEngine(policy, settings, Ranks(), Path("weights"), lambda: False)) as engine:
        for _ in range(2):
            engine.refit()
            assert disagreement(policy, engine, encoded).mean() < 1e-4
            perturb(policy.decoder.layers)


@pytest.fixture
def engine(server):
    policy = load_policy("builtin:tiny-omni", context_length=2048)
    settings = ServerSettings(urls=[server.url], start_timeout=400)
    with closing(ServerEngine(policy, settings, Ranks(), Path("weights"), lambda: False)) as engine:
        engine.refit()
        yield engine


@pytest.mark.slow
def test_a_server_seeds_each_rollout(engine):
    assert_rollouts_follow_their_own_seeds(engine.policy, engine)


@pytest.mark.slow
def test_a_server_applies_filters_and_stop_strings(engine):
    assert_filters_as_in_torch(engine.policy, engine)
    assert_stop_strings_end_rollouts(engine.policy, engine, continues=False)


@pytest.mark.slow
def test_a_server_of_another_kind_is_refused(server, capsys):
    assert server.fit("--trainer.precision bf16-mixed") == 1
    assert "has the dtype torch.float32, but this run needs torch.bfloat16" in capsys.readouterr().err


@pytest.mark.slow
def test_an_asynchronous_run_learns_within_the_age_limit_and_outlives_its_server(server, monkeypatch, capsys):
    training_step = GRPO.training_step

    def with_a_restart(module, step, index):
        if module.global_step == 34:
            server.kill()
            server.start(WORKER_APART)
        return training_step(module, step, index)

    monkeypatch.setattr(GRPO, "training_step", with_a_restart)
    assert server.fit(f"{AHEAD} --trainer.max_steps 40 --data.max_val_prompts 64 --trainer.val_check_interval 40") == 0
    assert "will be refitted" in capsys.readouterr().err
    assert server.titles() == ["VLLM::EngineCore", "VLLM::Worker"]
    before, *_, after = read_jsonl("run/metrics.jsonl")
    assert before["val/accuracy"] < 0.35 and after["val/accuracy"] > 0.6  # chance is 0.25
    ages = {group["step"] - 1 - rollout["policy_version"] for group in groups() for rollout in group["rollouts"]}
    assert ages == {0, 1}
    assert [record["train/rollout_age"] for record in steps()] == [0] + [1] * 39
    assert all(record["time/engine_idle"] >= 0 and record["time/trainer_idle"] > 0 for record in steps())
    assert len({group["id"] for group in groups()}) == 40 * 8


@pytest.mark.slow
def test_with_updates_in_flight_a_resumed_run_loses_and_repeats_no_prompt(server, monkeypatch, capsys):
    """It ends with a server that stays away: the run saves and says what to do."""
    more = f"{AHEAD} --model.rollout.max_age 2 --model.server.in_flight_updates true --trainer.max_steps 9"
    more += " --model.optimizer.learning_rate 2e-4"  # for twice the age
    training_step = GRPO.training_step

    def interrupted(module, step, index):
        if module.global_step == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        if module.global_step == 5:
            server.end()
        return training_step(module, step, index)

    with monkeypatch.context() as patch:
        patch.setattr(GRPO, "training_step", interrupted)
        assert server.fit(more) == 75
        assert server.fit(f"{more} --model.server.start_timeout 2") == 1
    assert "Start the servers with `omni serve`; the same command then continues" in capsys.readouterr().err
    assert list(RunFolder(Path("run")).checkpoints()) == [2, 6]
    assert [record["train/rollout_age"] for record in steps()] == [0, 1, 0, 1, 2, 2]
    assert all(record["train/token_mult_prob_error"] < 1.001 for record in steps() if not record["train/rollout_age"])
    assert server.fit("--trainer.max_steps 9 --model.engine torch") == 0
    assert [group["id"] for group in groups()] == prompts_of_a_plain_run(9)


def test_a_server_without_a_token_stays_on_loopback(monkeypatch, capsys):
    monkeypatch.delenv("OMNI_SERVER_TOKEN", raising=False)
    assert run(f"serve {SMALL} --host node7 --dry-run".split()) == 1
    assert "Set OMNI_SERVER_TOKEN" in capsys.readouterr().err
    assert run(f"serve {SMALL} --dry-run".split()) == 0
    assert "--host=127.0.0.1" in capsys.readouterr().out


def test_servers_of_one_model_share_a_folder_and_leave_no_temporary_one(monkeypatch, capsys, tmp_path):
    def served_folder(model):
        assert run(f"serve {SMALL} --model.name_or_path {model} --dry-run".split()) == 0
        words = capsys.readouterr().out.split()
        return Path(words[words.index("serve") + 1])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = served_folder("builtin:tiny-omni")
    assert (folder / "config.json").is_file()
    assert served_folder("builtin:tiny-omni") == folder
    assert served_folder(build_tiny_omni("other", layers="M*E")) != folder
    assert not list(tmp_path.glob("omni-serve-*"))


def test_the_guard_that_a_server_imports_loads_neither_torch_nor_lightning():
    code = "import sys, omni.app.serve.token_guard; sys.exit(bool({'torch', 'lightning'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
