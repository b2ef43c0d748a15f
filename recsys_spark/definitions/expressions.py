"""The arithmetic of declared objectives. It is parsed to a tree, and never run as Python."""

import ast
import math
from collections.abc import Callable, Mapping
from functools import cache, reduce
from typing import Any

lazy import numpy as np

from recsys_spark.errors import UserError

type Interval = tuple[Any, Any]  # a lower and an upper bound, each a scalar or an array

MAX_NODE_COUNT = 200


@cache
def parse_expression(text: str) -> ast.expr:
    try:
        tree = ast.parse(" ".join(text.lower().split()), mode="eval").body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        raise UserError(f"The objective `{text}` is not an arithmetic expression.") from None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    if len(nodes) > MAX_NODE_COUNT:
        raise UserError(f"The objective `{text}` has more than {MAX_NODE_COUNT} terms.")
    for node in nodes:
        if not _is_supported(node):
            raise UserError(
                f"The objective `{text}` cannot use `{ast.unparse(node)}`. It takes numbers, "
                "names, + - * /, norm(prediction), log(x), min(x, y) and max(x, y)."
            )
    return tree


def _is_supported(node: ast.expr) -> bool:
    match node:
        case ast.Constant(int() | float() as value):
            return abs(value) < 1e100
        case (
            ast.Name()
            | ast.UnaryOp(ast.USub())
            | ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div())
            | ast.Call(ast.Name("norm"), [ast.Name()], [])
            | ast.Call(ast.Name("log"), [_], [])
            | ast.Call(ast.Name("min" | "max"), [_, _, *_], [])
        ):
            return True
    return False


def list_variables(text: str, only_normalized: bool = False) -> list[str]:
    """
    >>> list_variables(text := "bid * max(norm(p_ctr), 0)"), list_variables(text, True)
    (['bid', 'p_ctr'], ['p_ctr'])
    """
    nodes = list(ast.walk(parse_expression(text)))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if only_normalized:
        nodes = [call.args[0] for call in calls if ast.unparse(call.func) == "norm"]
    functions = [call.func for call in calls]
    return sorted({n.id for n in nodes if isinstance(n, ast.Name) and n not in functions})


def evaluate_interval(
    text: str, variables: Mapping[str, Interval], norms: Mapping[str, Callable[[Any], Any]]
) -> Interval:
    """Return bounds on the expression for all values within the intervals of `variables`.

    For exact values both bounds are equal, unless the expression is undefined for them.

    >>> low, high = evaluate_interval("1 - 2 * x", {"x": (1, 3)}, {})
    >>> float(low), float(high)
    (-5.0, -1.0)
    """

    def evaluate_node(node: ast.expr) -> Interval:
        match node:
            case ast.Constant(int() | float() as value):
                return float(value), float(value)
            case ast.Name(name):
                return variables[name]
            case ast.UnaryOp(operand=operand):
                low, high = evaluate_node(operand)
                return -high, -low
            case ast.BinOp(left, operator, right):
                return _apply_operator(operator, evaluate_node(left), evaluate_node(right))
            case ast.Call(ast.Name("norm"), [ast.Name(name)]):
                return norms[name](variables[name][0]), norms[name](variables[name][1])
            case ast.Call(ast.Name("log"), [argument]):
                low, high = evaluate_node(argument)
                return np.log(np.maximum(low, 0)), np.log(np.maximum(high, 0))
            case ast.Call(ast.Name(name), arguments):
                lows, highs = zip(*map(evaluate_node, arguments), strict=True)
                select = np.minimum if name == "min" else np.maximum
                return reduce(select, lows), reduce(select, highs)
        raise ValueError(f"unsupported node: {ast.dump(node)}")

    with np.errstate(all="ignore"):
        return evaluate_node(parse_expression(text))


def _apply_operator(operator: ast.operator, left: Interval, right: Interval) -> Interval:
    if isinstance(operator, ast.Add):
        return left[0] + right[0], left[1] + right[1]
    if isinstance(operator, ast.Sub):
        return left[0] - right[1], left[1] - right[0]
    apply = np.multiply if isinstance(operator, ast.Mult) else np.divide
    corners = [apply(first, second) for first in left for second in right]
    low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
    if apply is np.divide:
        spans_zero = (right[0] <= 0) & (right[1] >= 0)
        return np.where(spans_zero, -math.inf, low), np.where(spans_zero, math.inf, high)
    return low, high
