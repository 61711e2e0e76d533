"""Expressions and statements as C. The functions are those of elementary.h, team.h and region.h."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from fxfusion.targets.codegen.ir import expressions as ir
from fxfusion.targets.codegen.ir.expressions import Op
from fxfusion.targets.codegen.ir.loops import Assign, Declare, For, IfBelow, Statement

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.bfloat16: "uint16_t",
    torch.float16: "uint16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
# How tightly an operator binds. Among the first three, the order is always written out.
_CHOICE, _BITS, _COMPARISON, _SUM, _PRODUCT, _PREFIX, _ATOM = range(7)
_INFIX = {
    **{op: (sign, _BITS) for op, sign in ((Op.AND, "&"), (Op.OR, "|"), (Op.XOR, "^"))},
    **{op: (sign, _COMPARISON) for op, sign in ((Op.EQUAL, "=="), (Op.BELOW, "<"), (Op.ABOVE, ">"))},
    **{
        op: (sign, _COMPARISON)
        for op, sign in ((Op.UNEQUAL, "!="), (Op.NOT_ABOVE, "<="), (Op.NOT_BELOW, ">="))
    },
    **{op: (sign, _SUM) for op, sign in ((Op.ADD, "+"), (Op.SUBTRACT, "-"))},
    **{op: (sign, _PRODUCT) for op, sign in ((Op.MULTIPLY, "*"), (Op.DIVIDE, "/"))},
}
_PREFIXES = {Op.NEGATE: "-", Op.NOT: "!", Op.INVERT: "~", Op.TO_FLOAT: "(float)", Op.TO_INT: "(int)"}
_BUILT_IN = Op.SQRT, Op.SIN, Op.COS, Op.FLOOR, Op.CEIL, Op.TRUNC
# Any other op is the function of its own name.
_CALLS = {
    **{op: f"__builtin_{op.name.lower()}f({{}})" for op in _BUILT_IN},
    Op.WIDE_SQRT: "__builtin_sqrt({})",
    Op.POWER: "__builtin_powf({})",
    Op.ROUND: "__builtin_rintf({})",
    Op.EXP: "exponential({})",
    Op.EXPM1: "exp_minus_one({})",
    Op.LOG: "logarithm({})",
    Op.LOG1P: "logarithm_of_next({})",
    Op.LOG2: "binary_logarithm({})",
    Op.TANH: "hyperbolic_tangent({})",
    Op.ERF: "error_function({})",
    Op.MAGNITUDE: "from_bits(bits_of({}) & 0x7fffffff)",
    Op.FLOOR_DIVIDE: "floor_div({})",
    Op.CHECKED_INDEX: "checked(frame, {})",
    Op.FINITE_ONLY: "finite_only(frame, {})",
    Op.NOTE_CLIPPING: "note_clipping(frame, {})",
}
_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_OPENMP = {Op.MAXIMUM: "max", Op.MOST: "max", Op.MINIMUM: "min", Op.LEAST: "min"}


def expression(x: ir.Expression, at_least: int = _CHOICE) -> str:
    """In brackets, unless it binds at least so tightly."""
    text, binding = _applied(x) if isinstance(x, ir.Apply) else (_leaf(x), _ATOM)
    return text if binding >= at_least else f"({text})"


def string(text: str | bytes) -> str:
    """A literal in which no character can end it, a comment or a line, or be part of a trigraph."""
    content = text.replace("\0", "\\0").encode(errors="surrogatepass") if isinstance(text, str) else text
    spelt = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in content)
    return f'"{"".join(spelt)}"'


def _applied(x: ir.Apply) -> tuple[str, int]:
    if x.op in _INFIX:
        sign, binding = _INFIX[x.op]
        left, right = (binding, binding + 1) if binding >= _SUM else (_SUM, _SUM)
        return f"{expression(x.operands[0], left)} {sign} {expression(x.operands[1], right)}", binding
    if x.op in _PREFIXES:
        return _PREFIXES[x.op] + expression(x.operands[0], _ATOM), _PREFIX
    if x.op is Op.SELECT:
        return "{} ? {} : {}".format(*map(expression, x.operands, (_COMPARISON, _BITS, _BITS))), _CHOICE
    call = _CALLS.get(x.op) or f"{x.op.name.lower()}({{}})"
    return call.format(", ".join(map(expression, x.operands))), _ATOM


def _place(x: ir.Element) -> str:
    return f"p{x.pointer}[{x.offset}]"


def _leaf(x: ir.Expression) -> str:
    match x:
        case ir.Variable():
            return x.name
        case ir.Element():
            half = _HALVES.get(x.address.buffer.dtype)
            return f"from_{half}({_place(x)})" if half else _place(x)
        case ir.OwnElement():
            return f"row[j - j0 + {x.shift}]" if x.shift != 0 else "row[j - j0]"
        case ir.OfSize():
            return str(x.size)
        case ir.Whole():
            return str(x.value) if x.value >= 0 else f"({x.value})"
        case ir.Literal() if isinstance(x.value, int):
            return f"(({C_TYPES[x.dtype]}){x.value % 2**64}ull)"
        case ir.Literal():
            text = x.value.hex().replace("inf", "INF").replace("nan", "(INF - INF)")
            return f"({text}{'f' * (x.dtype == torch.float32 and math.isfinite(x.value))})"
    raise TypeError(f"{x} is still a part of a formula")


def lines(statements: Iterable[Statement]) -> Iterator[str]:
    for each in statements:
        match each:
            case Declare(variable, is_constant):
                kind = "const " * is_constant + C_TYPES[variable.dtype]
                yield f"{kind} {variable.name} = {expression(variable.definition)};"
            case Assign(ir.Element() as target, value) if half := _HALVES.get(target.address.buffer.dtype):
                yield f"{_place(target)} = as_{half}({expression(value)});"
            case Assign(target, value):
                yield f"{expression(target)} = {expression(value)};"
            case For(name, start, stop, body, _, lanes) if lanes:
                yield f"for (long lot = {start}; lot < {stop}; lot += {lanes}) {{"
                yield from (f"const long first = least(lot, {stop - lanes});", *_simd_hint(body, ()))
                yield f"for (long lane = 0; lane < {lanes}; lane++) {{"
                yield from (f"SPARE const long {name} = first + lane;", *lines(body), "}", "}")
            case For(name, start, stop, body, totals):
                yield from () if totals is None else _simd_hint(body, totals)
                yield from (f"for (long {name} = {start}; {name} < {stop}; {name}++) {{", *lines(body), "}")
            case IfBelow(size, bound, below, otherwise):
                yield from (f"if ({size} < {bound}) {{", *lines(below))
                yield from ("}",) if otherwise is None else ("} else {", *lines(otherwise), "}")


def _simd_hint(body: Iterable[Statement], totals: Sequence[tuple[Op, ir.Variable]]) -> list[str]:
    """Clang warns if asked to vectorise a check of indices, or the extreme of floats that may be NaN."""
    clauses = (f" reduction({_OPENMP.get(op) or _INFIX[op][0]} : {total.name})" for op, total in totals)
    hint = "#pragma omp simd" + "".join(clauses)
    values = (each.variable.definition for each in body if isinstance(each, Declare))
    checks = any(isinstance(x, ir.Apply) and x.op is Op.CHECKED_INDEX for x in values)
    has_extreme = any(op in _OPENMP and total.dtype.is_floating_point for op, total in totals)
    return ["#ifndef __clang__", hint, "#endif"] if checks or has_extreme else [hint]
