"""Range checks that name the option."""

from omni.modules.errors import require


def at_least(minimum: float, group: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value >= minimum, f"model.{group}.{name} is {value}; it must be at least {minimum}.")
