from typing import Any


def generate(module: Any, prompt: Any, **sampling: Any) -> Any:
    raise NotImplementedError
