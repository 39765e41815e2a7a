import contextlib

import pytest

from tests.app.run import accidents


@pytest.fixture
def inputs(checkpoint):
    accidents.write_inputs(checkpoint("llama"))


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, checkpoint):
    """The folder of a run of six steps with `accidents.OPTIONS`, with every checkpoint. Its inputs lie beside it."""
    folder = tmp_path_factory.mktemp("undisturbed")
    accidents.write_inputs(checkpoint("llama"), folder)
    with contextlib.chdir(folder):
        options = "--trainer.max_steps 6 --trainer.val_check_interval 3 --checkpoint.every_n_steps 1"
        assert accidents.fit(f"{options} --checkpoint.keep null") == 0
    return folder / "run"
