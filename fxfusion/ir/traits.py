"""The one table of what is known about ops. A pass asks ``node.op in ops.RESHAPE``, and holds no list."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fxfusion.ir.ops import REDUCTIONS, OpType, op_type
from fxfusion.support.errors import ConfigError


class Family:
    """The canonical names of the ops that share a trait. ``|`` and ``-`` follow later declarations too."""

    def __init__(
        self, title: str, names: str = "", parts: Iterable[Family] = (), without: Family | None = None
    ) -> None:
        self._title = title
        self._names = dict.fromkeys(names.split())
        self._parts = tuple(parts)
        self._without = without

    @staticmethod
    def of(given: Any) -> Family:
        """Takes a family, an op in any spelling, or a collection of these."""
        if isinstance(given, Family):
            return given
        if isinstance(given, (list, tuple, set, frozenset)):
            parts = [Family.of(each) for each in given]
            return Family(" | ".join(map(str, parts)), parts=parts)
        name = op_type(given).name
        return Family(name, name)

    def __contains__(self, name: object) -> bool:
        if self._without is not None and name in self._without:
            return False
        return name in self._names or (bool(self._parts) and any(name in part for part in self._parts))

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys([*self._names, *(name for part in self._parts for name in part)])
        return (name for name in names if name not in (self._without or ()))

    def __or__(self, other: Any) -> Family:
        return Family.of([self, other])

    def __ror__(self, other: Any) -> Family:
        return Family.of([other, self])

    def __sub__(self, other: Any) -> Family:
        removed = Family.of(other)
        return Family(f"{self} but {removed}", parts=[self], without=removed)

    def __repr__(self) -> str:
        return self._title


def op_types(given: Iterable[Any]) -> list[OpType]:
    """Resolves ops in any spelling, and the members of families."""
    found: list[OpType] = []
    for each in given:
        found += [OpType(name, name) for name in each] if isinstance(each, Family) else [op_type(each)]
    return found


class ops:
    """The families of ops, and ``declare``, which adds a custom op to them."""

    CONV = Family("ops.CONV", "conv1d conv2d conv3d")
    CONV_TRANSPOSE = Family("ops.CONV_TRANSPOSE", "conv_transpose1d conv_transpose2d conv_transpose3d")
    # A function of each element of the first operand. Its other arguments are numbers.
    ACTIVATION = Family(
        "ops.ACTIVATION",
        """relu gelu silu sigmoid tanh hardtanh hardswish hardsigmoid leaky_relu elu celu selu mish softplus
        log_sigmoid hardshrink softshrink threshold""",
    )
    # Each element of the result comes from the same element of each operand, once they are broadcast.
    POINTWISE = Family(
        "ops.POINTWISE",
        """add sub mul div floor_divide remainder fmod pow neg positive abs sign sgn reciprocal sqrt rsqrt exp exp2
        expm1 log log2 log10 log1p logit logaddexp logaddexp2 xlogy hypot erf erfc erfinv lgamma digamma sinc sin
        cos tan asin acos atan atan2 sinh cosh asinh acosh atanh deg2rad rad2deg floor ceil round trunc frac copysign
        signbit nextafter clamp clamp_min clamp_max maximum minimum fmax fmin lerp addcmul addcdiv where masked_fill
        nan_to_num isnan isinf isfinite isposinf isneginf eq ne lt le gt ge logical_not logical_and logical_or
        logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift""",
        parts=[ACTIVATION],
    )
    COMMUTATIVE = Family(
        "ops.COMMUTATIVE",
        "add mul maximum minimum eq ne logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
    )
    # The same elements in the same order, under another shape.
    RESHAPE = Family("ops.RESHAPE", "reshape flatten unflatten squeeze unsqueeze")
    TRANSPOSE = Family("ops.TRANSPOSE", "permute transpose t mT numpy_T movedim")
    # Cuts its operand into pieces along one axis.
    SPLIT = Family("ops.SPLIT", "split chunk tensor_split unbind")
    # Over the axes in ``dim``, with ``keepdim``.
    REDUCTION = Family("ops.REDUCTION", REDUCTIONS)
    DROPOUT = Family("ops.DROPOUT", "dropout feature_dropout alpha_dropout feature_alpha_dropout")
    # Right for operands with any strides, so a rewrite upstream may hand it another layout.
    ANY_LAYOUT = Family("ops.ANY_LAYOUT")
    # Never run on real values while a module is being built: to fold constants, to verify or to tune.
    NOT_AT_BUILD_TIME = Family("ops.NOT_AT_BUILD_TIME")

    @staticmethod
    def declare(op: str | Callable[..., Any], *families: Family) -> None:
        """Adds an op to these families. It must have the trait that each stands for: nothing checks that."""
        name = op_type(op).name
        if not families or not all(any(family is own for own in vars(ops).values()) for family in families):
            raise ConfigError(
                f"ops.declare takes an op and one or more of the families in ops, as in "
                f"ops.declare({name!r}, ops.ACTIVATION), not {families!r}"
            )
        for family in families:
            family._names[name] = None
