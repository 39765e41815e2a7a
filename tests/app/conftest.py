import pytest

from omni.app.commands import run


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """The folder of one large step of tiny.yaml, between two greedy validations. Copy it to write into it."""
    folder = tmp_path_factory.mktemp("run")
    command = "fit --config tiny.yaml --data.prompts_per_step 4 --data.max_val_prompts 8 --trainer.max_steps 1"
    command += " --model.optimizer.learning_rate 0.03 --model.rollout.val_temperature 0"
    assert run([*command.split(), "--trainer.default_root_dir", str(folder)]) == 0
    return folder
