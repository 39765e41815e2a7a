"""Images and text need no PyAV, which brings FFmpeg and does not load everywhere."""

import re
import subprocess
import sys

import pytest

WITHOUT_AV = """
import importlib, pkgutil, sys

sys.modules["av"] = None

for name in ("omni.app", "omni.datamodules"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)

from omni.app.commands import run

fit = "fit --config tiny.yaml --trainer.max_steps 1 --data.prompts_per_step 2 --data.max_val_prompts 1"
fit += " --model.rollout.group_size 2 --model.rollout.max_new_tokens 2 --trainer.default_root_dir"
assert run(f"{fit} images".split()) == 0
assert run(f"{fit} video --data.train builtin:blinks".split()) == 1
assert run(f"{fit} sound --data.train builtin:beeps".split()) == 1
"""


@pytest.mark.slow
def test_images_train_and_video_and_sound_name_what_they_lack(tmp_path):
    result = subprocess.run([sys.executable, "-c", WITHOUT_AV], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.glob("images/**/image-*.jpg"))
    errors = re.findall(r"^error: The (\w+) builtin:.* needs PyAV.*`pip install av`", result.stderr, re.MULTILINE)
    assert errors == ["video", "sound"], result.stderr
