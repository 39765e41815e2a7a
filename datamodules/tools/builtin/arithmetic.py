"""A calculator. It walks the syntax tree of an expression and runs none of it, and every number has a bounded size.

Numbers are fractions, so 0.1 + 0.2 is 0.3 and 1 / 3 * 3 is 1. What no fraction equals, such as a root, is a float.
"""

import ast
import math
import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction

from omni.datamodules.tools.provider import ToolError

Number = Fraction | float

_MAX_CHARACTERS = 1000
_MAX_DIGITS = 1000  # of a numerator or a denominator
_MAX_DEPTH = 100
_SHOWN_DIGITS = 12  # of a result that is not exact
_TOO_LARGE = 10**_MAX_DIGITS
_MAX_FACTORIAL = 449  # the last below that
_SIGNS = str.maketrans(
    {
        "^": "**",
        "\N{MULTIPLICATION SIGN}": "*",
        "\N{MIDDLE DOT}": "*",
        "\N{DIVISION SIGN}": "/",
        "\N{MINUS SIGN}": "-",
        "\N{GREEK SMALL LETTER PI}": "pi",
    }
)
_TOKEN = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)|[a-z]\w*|\*\*|//|[-+*/%(),]|(\S)", re.ASCII)
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Compute an arithmetic expression.

    Args:
        expression: Such as (2 + 3.5) * 4 ** 2 / sqrt(7). It may use + - * / // % **, pi, e and the usual functions.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ToolError(f"The expression has over {_MAX_CHARACTERS} characters.")
    numbers: list[str] = []
    tokens = []
    for match in _TOKEN.finditer(expression.translate(_SIGNS).lower().strip().removesuffix("=")):
        if match[2]:
            raise ToolError(f"{match[2]!a} is not allowed. Use numbers, + - * / // % ** and parentheses.")
        # The parser gets each number's place in a list. It would round decimals, and refuse 007.
        tokens.append(str(len(numbers)) if match[1] else match[0])
        numbers += [match[1]] if match[1] else []
    try:
        return _shown(_value(ast.parse(" ".join(tokens), mode="eval").body, numbers, _MAX_DEPTH))
    except SyntaxError:
        raise ToolError("The expression cannot be read. Check its parentheses, and write * for each product.") from None
    except (RecursionError, MemoryError):  # the parser's own limits
        raise ToolError("The expression is nested too deeply.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except OverflowError:
        raise ToolError("A number is too large or too small.") from None
    except ValueError:
        raise ToolError("The result is not a real number.") from None


def _value(node: ast.expr, numbers: list[str], depth: int) -> Number:
    if not depth:
        raise RecursionError
    steps = []
    while isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:  # a long sum leans left, and is not deep
        steps.append((_OPERATORS[type(node.op)], node.right))
        node = node.left
    result = _bounded(_term(node, numbers, depth - 1))
    for apply, right in reversed(steps):
        result = _bounded(apply(result, _value(right, numbers, depth - 1)))
    return result


def _term(node: ast.expr, numbers: list[str], depth: int) -> Number | int:
    match node:
        case ast.Constant(value=int(place)):
            return _literal(numbers[place])
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _value(operand, numbers, depth) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            values = [_value(argument, numbers, depth) for argument in arguments]
            try:
                return _FUNCTIONS[name](*values)
            except TypeError:
                raise ToolError(f"{name} does not take {len(values)} arguments.") from None
        case ast.Name(id=name) | ast.Call(func=ast.Name(id=name)) if name not in (*_FUNCTIONS, *_CONSTANTS):
            raise ToolError(f"{name[:20]} is unknown. Use pi, e, or one of the functions {', '.join(_FUNCTIONS)}.")
        case ast.Tuple():
            raise ToolError("Give one expression, and write numbers without commas.")
    raise SyntaxError


def _literal(text: str) -> Fraction:
    if abs(int(text.partition("e")[2] or 0)) > 2 * _MAX_DIGITS:
        raise OverflowError
    return Fraction(text)


def _bounded(number: Number | int) -> Number:
    if isinstance(number, float):
        if not math.isfinite(number):
            raise OverflowError
        return number
    if max(abs(number.numerator), number.denominator) < _TOO_LARGE:
        return Fraction(number)
    if not float(number):  # it is not zero, and must not be shown as that
        raise OverflowError
    return float(number)  # a long fraction of ordinary size, as compound interest gives


def _power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        root = _root(base, exponent.denominator)
        size = 0 if root is None else math.log10(max(abs(root.numerator), root.denominator))
        if root is not None and (not size or abs(exponent.numerator) <= _MAX_DIGITS / size):
            return root**exponent.numerator
    result = math.pow(base, exponent)
    if base and not result:
        raise OverflowError
    return result


def _root(number: Fraction, degree: int) -> Fraction | None:
    """The fraction whose power of that degree is the number, if one is found."""
    if degree == 1:
        return number
    if degree > 64 or (number < 0 and degree % 2 == 0):
        return None
    sides = (abs(number.numerator), number.denominator)
    top, bottom = (math.isqrt(side) if degree == 2 else round(side ** (1 / degree)) for side in sides)
    root = Fraction(top if number >= 0 else -top, bottom)
    return root if root**degree == number else None


def _whole(number: Number, largest: int = _TOO_LARGE) -> int:
    if number != int(number):
        raise ToolError("That function takes whole numbers.")
    if abs(int(number)) > largest:
        raise OverflowError
    return int(number)


def _round(number: Number, digits: Number = Fraction(0)) -> Fraction:
    """Halves go away from zero, as at school."""
    unit = Fraction(10) ** -_whole(digits, _MAX_DIGITS)
    return math.floor(abs(Fraction(number)) / unit + Fraction(1, 2)) * unit * (-1 if number < 0 else 1)


def _comb(total: Number, chosen: Number) -> int:
    fewer = min(_whole(chosen), _whole(total) - _whole(chosen))
    if fewer > 0 and (fewer > 4 * _MAX_DIGITS or fewer * (math.log10(int(total)) - math.log10(fewer)) > _MAX_DIGITS):
        raise OverflowError
    return math.comb(int(total), int(chosen))


def _lcm(*numbers: Number) -> Number:
    result: Number = Fraction(1)
    for number in numbers:
        result = _bounded(math.lcm(_whole(result), _whole(number)))
    return result


def _shown(number: Number) -> str:
    """Exact if its decimals end. Otherwise it is rounded, and a short fraction is given too."""
    if isinstance(number, float):
        return f"{number + 0.0:.{_SHOWN_DIGITS}g}"
    ends = pow(10, number.denominator.bit_length(), number.denominator) == 0
    is_short = number.denominator < 10**30
    context = Context(prec=2 * _MAX_DIGITS if ends and is_short else max(_SHOWN_DIGITS, len(str(int(number))) + 3))
    text = format(context.divide(Decimal(number.numerator), Decimal(number.denominator)), "f" if is_short else "g")
    return f"{text} (exactly {number})" if is_short and not ends else text


_OPERATORS: dict[type[ast.operator], Callable[[Number, Number], Number]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
_FUNCTIONS: dict[str, Callable[..., Number | int]] = {
    "sqrt": lambda number: _power(number, Fraction(1, 2)),
    "pow": _power,
    "abs": abs,
    "round": _round,
    "floor": math.floor,
    "ceil": math.ceil,
    "min": min,
    "max": max,
    "factorial": lambda number: math.factorial(_whole(number, _MAX_FACTORIAL)),
    "comb": _comb,
    "gcd": lambda *numbers: math.gcd(*map(_whole, numbers)),
    "lcm": _lcm,
    "ln": math.log,
    **{name: getattr(math, name) for name in ("log", "log2", "log10", "exp", "radians", "degrees")},
    **{name: getattr(math, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
}
