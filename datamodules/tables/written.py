"""Numbers, labels and days that compute as what they are, but print as a person wrote them; and the user's own paths.

This file loads no library, since such values travel to the graders' processes.
"""

from datetime import datetime
from decimal import Decimal
from typing import Self


class Written(float):
    """A real number that prints as its file has it, so that the answer 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class Real(float):
    """A number from a column of floats. It prints in the fewest digits that identify it, without an exponent."""

    __slots__ = ()

    def __str__(self) -> str:
        return format(Decimal(repr(self)), "f").removesuffix(".0") if self else "0"


class Fixed(Decimal):
    """A number from a column of decimals. It prints without an exponent."""

    def __str__(self) -> str:
        return super().__format__("f")

    def __format__(self, spec: str, /) -> str:  # type: ignore[override]
        return super().__format__(spec or "f")


class Label(int):
    """The number of a class, which prints as the class's name. A missing label, -1, has an empty name."""

    name: str

    def __new__(cls, number: int, name: str = "") -> Self:
        label = super().__new__(cls, number)
        label.name = name
        return label

    def __str__(self) -> str:
        return self.name


class Day(datetime):
    """A timestamp at midnight, which is how pandas stores a date. It prints as that date."""

    def __str__(self) -> str:
        return self.date().isoformat()


class OwnPath(str):
    """The name of a file that the user's program holds as a file, and not as a mere text. It may lie in any folder."""

    __slots__ = ()
