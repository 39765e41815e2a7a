"""The calculator: exact where it can be, bounded, and deaf to code."""

import math

import pytest

from omni.datamodules.tools.builtin.arithmetic import calculator
from omni.datamodules.tools.provider import ToolError


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("2 + 3 * 4", "14"),
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        ("2 / 3", "0.666666666667 (exactly 2/3)"),
        ("-1 / 1024", "-0.0009765625"),
        ("123456789123456789 * 987654321987654321", str(123456789123456789 * 987654321987654321)),
        ("12345678901234567890.12 + .01", "12345678901234567890.13"),
        ("10**20 / 3", f"{'3' * 20}.333 (exactly {10**20}/3)"),
        ("1 + 2^3^2", "513"),
        ("-2**2 + 2**-2", "-3.75"),
        (" 007 \N{MULTIPLICATION SIGN} 1.5E3 =\n", "10500"),
        ("-7 // 2 + -7 % 2", "-3"),
        ("sqrt(10**40) + 1", str(10**20 + 1)),
        ("(-8) ** (1/3) + sqrt(0.25)", "-1.5"),
        ("sqrt(2)", "1.41421356237"),
        ("1.0001 ** 10000", "2.71814592682"),
        ("cos(pi) + log(e) + log(1000, 10)", "3"),
        ("round(2.675, 2) + round(-2.5) + floor(1.9) + abs(-1) + max(1, 2)", "3.68"),
        ("factorial(25) + comb(52, 5) + gcd(12, 18) + lcm(4, 6)", str(math.factorial(25) + 2598960 + 6 + 12)),
        ("1 ** 9**99", "1"),
        ("+".join("1" * 400), "400"),
    ],
    ids=lambda value: value[:24],
)
def test_results(expression, expected):
    assert calculator(expression) == expected


@pytest.mark.parametrize(
    ("expressions", "message"),
    [
        (["9**9**9", "0.5**9**9", "factorial(10**9)", "1e999999999", "1e-999999999", "10**999 * 10"], "too large"),
        (["comb(10**99, 10**9)", "round(1, 10**9)", "exp(1000)", "exp(700) * exp(700)"], "too large"),
        (["-" * 900 + "1", "1**" * 300 + "1", "abs(" * 150 + "1" + ")" * 150], "nested too deeply"),
        (["1+" * 600 + "1"], "over 1000 characters"),
        (["1 / 0", "1 % 0", "0 ** -1", "pi // 0"], "Division by zero"),
        (["sqrt(-1)", "log(0)", "(-2) ** 0.5", "factorial(-1)"], "not a real number"),
        (["", "1 +", "2 (3)", "1 2", "2 pi", "sqrt", "1 if 2 else 3", "(" * 400 + "1" + ")" * 400], "cannot be read"),
        (["__import__('os')", "(1).real", "[1]", "1 < 2", "5!", "\0"], "is not allowed"),
        (["x + 1", "exit()", "True", "nan"], "is unknown"),
        (["1,000 + 2"], "without commas"),
        (["sqrt(1, 2)", "max()"], "does not take"),
        (["factorial(2.5)"], "whole numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_told_to_the_model(expressions, message):
    for expression in expressions:
        with pytest.raises(ToolError, match=message):
            calculator(expression)
