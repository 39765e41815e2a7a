"""Wrote `stored/` and `interface.json`, with the code of the release (commit e71c177). Never run it on newer code.

    mkdir -p RELEASE/omni && touch RELEASE/omni/__init__.py
    git archive e71c177 app configs datamodules modules | tar -x -C RELEASE/omni
    PYTHONPATH=RELEASE python -m tests.release.write_stored

Each run makes three steps and then loses its last checkpoint, as if it had been killed. So its folder also records
which prompts and metrics the step after the checkpoint must have.
"""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import tests.conftest  # noqa: F401 (keeps everything offline and on loopback)
from omni.app.cli import ResolvedOptions
from omni.app.commands import run
from omni.app.recipes import shipped_recipes
from omni.modules.policy import tiny
from tests import models, processes
from tests.release import interface
from tests.release.runs import EVALUATION, RUNS, STORED, fingerprints

SMALL = """\
model:
  name_or_path: small-omni
  rollout: {group_size: 4, max_new_tokens: 4, val_temperature: 0}
  optimizer: {learning_rate: 0.01, rollouts_per_update: 8}
data:
  prompts_per_step: 4
  max_val_prompts: 4
  rewards: [{name: 'reward.py:letters', workers: 0}]
trainer: {max_steps: 3}
checkpoint: {every_n_steps: 2}
log: {train_groups: 4, val_groups: 1, preview_mib: 0.002}
"""


def write_models():
    """An Omni with every kind of layer, and a text model that vLLM can serve. Each trains about 7,000 weights."""
    language = {"head_dim": 4, "num_attention_heads": 2, "num_key_value_heads": 1, "mamba_num_heads": 2}
    language |= {"mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "n_routed_experts": 4}
    language |= {"moe_intermediate_size": 8}
    sound = {"hidden_size": 8, "intermediate_size": 8, "subsampling_conv_channels": 2}
    language_fields = tiny._language_fields
    sound_fields = tiny._sound_fields
    with mock.patch.multiple(
        tiny,
        _WIDTH=8,
        _LIKELY=tiny._LIKELY[:-1],  # without the end token, or greedy responses are empty
        _language_fields=lambda *arguments: language_fields(*arguments) | language,
        _sound_fields=lambda: sound_fields() | sound,
    ):
        tiny.build_tiny_omni("small-omni", layers="M*E")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    models.causal("Llama", "small-llama", **sizes, head_dim=32, tie_word_embeddings=True)


def write_inputs():
    Path("small.yaml").write_text(SMALL)
    rows = ({"id": f"row {n}", "question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(40))
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("reward.py").write_text(
        'def letters(response, answer):\n    """Differs between random responses."""\n'
        "    return sum(map(str.isalpha, response)) / 16\n"
    )


def serve(options, port):
    os.setsid()
    return run(f"serve {options} --port {port}".split())


def fit_with_a_server(options):
    port = processes.reserve_port()
    (server,) = processes.start(serve, f"{options} --model.vllm.gpu_memory_utilization 0.1", port)
    try:
        return processes.omni(f"fit {options} --model.server.urls [http://127.0.0.1:{port}]")
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def write_run(stored):
    before = set(Path().glob("runs/*"))
    if "--model.engine server" in stored.options:
        assert fit_with_a_server(stored.options) == 0
    else:
        assert processes.omni(f"fit {stored.options}", ranks=stored.ranks) == 0
    (folder,) = set(Path().glob("runs/*")) - before
    last = folder / "checkpoints" / "step-000003.ckpt"
    shutil.rmtree(last) if last.is_dir() else last.unlink()
    shutil.rmtree(folder / "tensorboard")  # its file names hold the name of the machine
    (folder / ".lock").unlink(missing_ok=True)
    assert run(["export", str(folder), "export", "--float32"]) == 0
    written = {"folder": str(folder), "weights": fingerprints(Path("export"))}
    written["export_record"] = json.loads(Path("export/omni_export.json").read_text())
    shutil.rmtree("export")
    return written


def default_folders():
    """Where each shipped recipe went. An overlay is laid over tiny.yaml, since it names no model."""
    folders = {}
    for name, path in shipped_recipes().items():
        options = f"--config {name}" if "name_or_path" in path.read_text() else f"--config tiny.yaml --config {name}"
        folders[options] = str(ResolvedOptions(options.split(), run=False).folder)
    return folders


def main():
    described = interface.describe() | {"default_folders": default_folders()}
    STORED.with_name("interface.json").write_text(json.dumps(described, indent=1) + "\n")
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    os.chdir(STORED)
    write_models()
    write_inputs()
    expected = {name: write_run(stored) for name, stored in RUNS.items()}
    assert processes.omni(f"eval {expected['single-file']['folder']} {EVALUATION} --out evaluation") == 0
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree("__pycache__", ignore_errors=True)


if __name__ == "__main__":
    main()
