"""`writer`, which runs a test once with each real chat template."""

from functools import cache

import pytest

from tests.helpers import load_policy
from tests.modules.rollout.episodes.playing import call
from tests.templates import TEMPLATES, model_with


class Writer:
    """Writes turns as the model of a template does."""

    def __init__(self, name, folder):
        self.path = model_with(name, folder)
        self.policy = load_policy(self.path, context_length=4096)
        self.thinks = name in ("nemotron", "qwen3.5")  # their prompts open the thinking
        self.form = "xml" if self.thinks else "json"
        self._after_thought = {"nemotron": "Hm.\n</think>\n", "qwen3.5": "Hm.\n</think>\n\n", "smolvlm": " "}.get(
            name, ""
        )
        self._after_calls = "\n" if name == "nemotron" else ""

    def says(self, text):
        return self._after_thought + text

    def calls(self, name, *arguments):
        return self.says("\n".join(call(name, self.form, **each) for each in arguments)) + self._after_calls

    def echoes(self, *texts):
        return self.calls("echo", *({"text": text} for text in texts))

    def looks(self, *numbers):
        return self.calls("look", *({"number": number} for number in numbers))


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    return cache(lambda name: Writer(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(params=TEMPLATES)
def writer(request, writers):
    return writers(request.param)
