"""A module's rules for its dynamic sizes, which are Python expressions, as C in doubles: see kernels/plan.h."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from functools import reduce

from fxfusion.capturing.interface import SizeRules
from fxfusion.errors import Refused
from fxfusion.targets.codegen.render.expressions import string

_SIGNS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.And: "&&", ast.Or: "||",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_OF_TWO: dict[object, str] = {
    **{kind: f"({{0}} {sign} {{1}})" for kind, sign in _SIGNS.items()},
    ast.FloorDiv: "floor_of_quotient({0}, {1})",
    ast.Mod: "({0} - floor_of_quotient({0}, {1}) * {1})",
    ast.Pow: "__builtin_pow({0}, {1})",
    "min": "smaller_size({0}, {1})",
    "max": "larger_size({0}, {1})",
}
_OF_ONE: dict[object, str] = {
    ast.USub: "(-{})",
    ast.Not: "(!{})",
    "torch.sym_float": "{}",
    "torch._sym_sqrt": "__builtin_sqrt({})",
    "abs": "__builtin_fabs({})",
    "round": "__builtin_rint({})",
    **{f"math.{name}": f"__builtin_{name}({{}})" for name in ("floor", "ceil", "trunc", "log2")},
}


def broken_rule(rules: SizeRules, size_codes: Sequence[str]) -> list[str]:
    """``size_codes`` says how the rules spell each size in ``given``. Raises Refused."""
    known = {code: f"(double)given[{place}]" for place, code in enumerate(size_codes)}

    def in_c(code: str) -> str:
        return _rendered(ast.parse(code, mode="eval").body, known)

    known |= {name: in_c(code) for name, code in rules.definitions.items()}
    return [
        "static const char *broken_rule(SPARE const long *given) {",
        *(f"  if (!{in_c(code)}) return {string(text)};" for code, text in rules.conditions),
        "  return 0;",
        "}",
    ]


def _rendered(node: ast.expr, known: Mapping[str, str]) -> str:
    def applied(kind: object, *operands: ast.expr) -> str:
        if kind not in (_OF_ONE if len(operands) == 1 else _OF_TWO):
            raise Refused(
                f"a rule for its dynamic sizes holds {ast.unparse(node)}, which a library cannot compute."
            )
        parts = [_rendered(each, known) for each in operands]
        return _OF_ONE[kind].format(*parts) if len(parts) == 1 else reduce(_OF_TWO[kind].format, parts)

    match node:
        case ast.Name() | ast.Subscript() if ast.unparse(node) in known:
            return known[ast.unparse(node)]
        case ast.Constant(int() | float() as number):
            return repr(float(number))
        case ast.UnaryOp(op, operand):
            return applied(type(op), operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return applied(type(op), left, right)
        case ast.BoolOp(op, operands):
            return applied(type(op), *operands)
        case ast.Call(function, operands, []):
            return applied(ast.unparse(function), *operands)
        case ast.IfExp(test, first, second):
            return "({} ? {} : {})".format(*(_rendered(each, known) for each in (test, first, second)))
    return applied(None)
