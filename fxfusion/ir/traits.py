"""The one table of what is known about ops. A pass asks ``node.op in ops.RESHAPE``, and holds no list."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from fxfusion.errors import ConfigError
from fxfusion.ir.op_names import op_type
from fxfusion.ir.ops import REDUCTIONS, OpType, overloads_named
from fxfusion.ir.signatures import what_is_lacking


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
        if name in self._names:
            return True
        for part in self._parts:  # noqa: SIM110 (a generator takes three times as long)
            if name in part:
                return True
        return False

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


# These hand on both a NaN and the sign of a zero, and make nothing more of either.
_TAME = Family(
    "tame ops",
    """add sub mul neg positive sqrt expm1 log1p sin tan sinh atan erf floor ceil round trunc clamp clamp_min
    clamp_max maximum minimum max min lerp addcmul where masked_fill to relu gelu silu sigmoid tanh hardtanh hardswish
    hardsigmoid leaky_relu elu celu selu mish softplus log_sigmoid threshold prelu glu layer_norm native_layer_norm
    rms_norm batch_norm _native_batch_norm_legit_no_training group_norm instance_norm scaled_dot_product_attention
    lstm gru scatter scatter_add index_add mse_loss nll_loss_nd""",
)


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
        logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__
        __rshift__ float_power ldexp heaviside angle rrelu i0 special_erfcx special_log_ndtr special_ndtri""",
        parts=[ACTIVATION],
    )
    COMMUTATIVE = Family(
        "ops.COMMUTATIVE",
        "add mul maximum minimum eq ne logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
    )
    # The same elements in the same order, under another shape.
    RESHAPE = Family("ops.RESHAPE", "reshape flatten unflatten squeeze unsqueeze")
    TRANSPOSE = Family("ops.TRANSPOSE", "permute transpose t mT numpy_T movedim")
    # Its operand, or several copies of it along some axes.
    REPEAT = Family("ops.REPEAT", "expand broadcast_to repeat tile")
    # Cuts its operand into pieces along one axis.
    SPLIT = Family("ops.SPLIT", "split chunk tensor_split unbind")
    # Over the axes in ``dim``, with ``keepdim``.
    REDUCTION = Family("ops.REDUCTION", REDUCTIONS)
    DROPOUT = Family("ops.DROPOUT", "dropout feature_dropout alpha_dropout feature_alpha_dropout")
    # Over windows of the last one, two or three axes.
    POOL = Family(
        "ops.POOL",
        """max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d
        avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
        _adaptive_avg_pool3d""",
    )
    # Each element of the result is an element of an operand, or a fixed number, whatever their values are.
    REARRANGE = Family(
        "ops.REARRANGE",
        """getitem select slice narrow expand_as broadcast_tensors reshape_as unfold
        diagonal alias detach lift_fresh_copy contiguous clone copy cat stack hstack vstack
        repeat_interleave flip roll tril triu pad constant_pad_nd reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d index index_select gather embedding index_put index_copy
        select_scatter slice_scatter pixel_shuffle pixel_unshuffle channel_shuffle im2col upsample_nearest1d
        upsample_nearest2d upsample_nearest3d""",
        parts=[RESHAPE, TRANSPOSE, REPEAT, SPLIT],
    )
    # Each element of the result is a sum of elements, or of products of elements, of the operands.
    WEIGHTED_SUM = Family(
        "ops.WEIGHTED_SUM",
        """linear matmul addmm baddbmm einsum convolution cumsum upsample_linear1d upsample_bilinear2d
        upsample_bicubic2d upsample_trilinear3d""",
        parts=[CONV, CONV_TRANSPOSE],
    )
    # Reads the shape, dtype or device of its operands, and none of their elements.
    READS_NO_ELEMENT = Family(
        "ops.READS_NO_ELEMENT",
        """sym_size sym_numel empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full
        _assert_tensor_metadata""",
    )
    # Right, and as accurate, for operands with any strides, so a rewrite upstream may hand it another layout.
    # Channels-last group_norm and vector norms are not: they add up in one long run, and lose digits.
    ANY_LAYOUT = Family(
        "ops.ANY_LAYOUT",
        """to prelu glu softmax log_softmax layer_norm native_layer_norm rms_norm batch_norm
        _native_batch_norm_legit_no_training scaled_dot_product_attention max min argmax argmin all any topk sort
        item _assert_async""",
        parts=[POINTWISE, REDUCTION, DROPOUT, POOL, REARRANGE, WEIGHTED_SUM, READS_NO_ELEMENT],
    )
    # A NaN in an operand makes a NaN of every floating-point result that depends on it.
    KEEPS_NAN = Family(
        "ops.KEEPS_NAN",
        """div pow reciprocal rsqrt addcdiv atan2 exp exp2 log log2 log10 cos cosh erfc abs softmax log_softmax
        norm linalg_vector_norm cross_entropy_loss""",
        parts=[_TAME, REDUCTION, POOL, REARRANGE, WEIGHTED_SUM, DROPOUT],
    )
    # Gives the very same result for -0.0 as for 0.0.
    IGNORES_ZERO_SIGN = Family(
        "ops.IGNORES_ZERO_SIGN",
        """exp exp2 log log2 log10 cos cosh erfc abs sign sigmoid softplus softmax log_softmax norm
        linalg_vector_norm cross_entropy_loss var std logsumexp eq ne lt le gt ge isnan isinf isfinite logical_not
        logical_and logical_or logical_xor argmax argmin all any""",
    )
    # Has no pole or jump between -0.0 and 0.0, so its results for the two differ at most in the sign of a zero.
    CONTINUOUS_AT_ZERO = Family(
        "ops.CONTINUOUS_AT_ZERO",
        "nan_to_num fmax fmin topk sort hardshrink softshrink",
        parts=[_TAME, REDUCTION, POOL, REARRANGE, WEIGHTED_SUM, DROPOUT],
    )
    # Has no backward, so a module that calls it refuses inputs that need a gradient.
    NO_GRADIENT = Family("ops.NO_GRADIENT")
    # Never run on real values while a module is being built: to fold constants, to verify or to tune.
    NOT_AT_BUILD_TIME = Family("ops.NOT_AT_BUILD_TIME")

    @staticmethod
    def declare(op: str | Callable[..., Any], *families: Family) -> None:
        """Adds an op to these families. It must have the trait that each stands for: only its schema is checked."""
        name = op_type(op).name
        if not families or not all(any(family is own for own in vars(ops).values()) for family in families):
            raise ConfigError(
                f"ops.declare takes an op and one or more of the families in ops, as in "
                f"ops.declare({name!r}, ops.ACTIVATION), not {families!r}"
            )
        for family in families:
            for overload in () if name in family else overloads_named(name):
                if lack := what_is_lacking(overload, family._title):
                    raise ConfigError(f"An op in {family} must {lack}, which {overload._schema} does not")
        for family in families:
            family._names[name] = None


def declarations() -> Hashable:
    """Changes when an op joins a family, for whoever keeps something that was made from the members."""
    return tuple(tuple(family._names) for family in vars(ops).values() if isinstance(family, Family))
