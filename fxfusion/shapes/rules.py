"""Where torch's fake kernels are missing or slow, or differ from the real ones in strides or in what they accept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfusion.ir.desc import has_order, same_shape, same_size
from fxfusion.ir.literals import leaves
from fxfusion.ir.ops import target_name
from fxfusion.support.torch_internals import OpOverload, storage_id, suggest_memory_format

CONVOLUTIONS = frozenset(
    {"convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}
)
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ONE_DTYPE = CONVOLUTIONS | {
    "matmul",
    "linear",
    "addmm",
    "baddbmm",
    "addbmm",
    "addmv",
    "mv",
    "dot",
    "bilinear",
}
_NOT_BOOLEAN = _ONE_DTYPE | {"relu", "neg", "sub", "hardtanh"}
_SQUEEZES = (torch.ops.aten.squeeze, torch.ops.aten.squeeze_, torch.ops.aten.squeeze_copy)
_NORMS = frozenset({"layer_norm", "batch_norm", "group_norm"})
_FLOATING = _NORMS | {"gelu", "silu", "softmax", "log_softmax", "hardswish", "leaky_relu", "rms_norm"}


def is_squeeze(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.overloadpacket in _SQUEEZES


def squeezed_sizes(args: Sequence[Any]) -> list[Any]:
    """The sizes of the axes that a squeeze with these arguments drops if they are 1."""
    x = args[0]
    axes = [axis for axis in leaves(args[1:]) if -x.ndim <= axis < x.ndim] if args[1:] else range(x.ndim)
    return [x.shape[axis] for axis in axes]


def is_sometimes_one(size: Any) -> bool:
    return not same_size(size, 1) and not statically_known_true(size != 1)


def check_operands(op: OpOverload, args: tuple[Any, ...], autocast: bool) -> None:
    name = target_name(op)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    dtypes = {tensor.dtype for tensor in tensors}
    if name in _ONE_DTYPE and len(dtypes) > 1 and not autocast:
        raise RuntimeError("its operands must have one dtype")
    if name in _NORMS and len(dtypes) > 1 and not autocast:
        rest = {tensor.dtype for tensor in tensors[1:]}
        if tensors[0].element_size() != 2 or rest != {torch.float32}:
            raise RuntimeError("its parameters must have the input's dtype, or be float32 for a 16-bit input")
    if name in _FLOATING and not tensors[0].is_floating_point() and not isinstance(args[-1], torch.dtype):
        raise RuntimeError("it takes floating-point tensors")
    if name in _NOT_BOOLEAN and torch.bool in dtypes:
        raise RuntimeError("it does not take boolean tensors")
    if name in ("addmm", "baddbmm") and args[1].ndim > 1 and args[2].ndim > 1:
        _check_addend(args[0], (*args[1].shape[:-1], args[2].shape[-1]))
    if name == "linear" and args[2] is not None and args[1].ndim == 2:
        _check_addend(args[2], (*args[0].shape[:-1], args[1].shape[0]))
    if name in CONVOLUTIONS - {"convolution"}:
        _check_channels(args, transposed="transpose" in name)


def _check_addend(addend: torch.Tensor, product: tuple[Any, ...]) -> None:
    sizes = zip(reversed(addend.shape), reversed(product))
    if addend.ndim > len(product) or not all(same_size(a, 1) or a == b for a, b in sizes):
        raise RuntimeError(f"the addend cannot be broadcast to the shape of the product, {list(product)}")


def _check_channels(args: tuple[Any, ...], transposed: bool) -> None:
    x, weight, bias, groups = *args[:3], args[6]
    taken, given = (
        (weight.shape[0], weight.shape[1] * groups)
        if transposed
        else (weight.shape[1] * groups, weight.shape[0])
    )
    if x.ndim >= weight.ndim - 1 and x.shape[1 - weight.ndim] != taken:
        raise RuntimeError(f"the weight takes {taken} channels")
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != given):
        raise RuntimeError(f"the bias must have the shape [{given}]")


def _onednn_conv(x: torch.Tensor, weight: torch.Tensor, bias: Any, *options: Any) -> torch.Tensor:
    padding, stride, dilation = options[:3]
    window = zip(x.shape[2:], weight.shape[2:], padding, stride, dilation)
    sizes = [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, pad, step, gap in window]
    # With a packed weight the result is channels-last, whatever the input is.
    return x.new_empty((x.shape[0], *sizes, weight.shape[0])).movedim(-1, 1)


def _onednn_linear(x: torch.Tensor, weight: torch.Tensor, *options: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _reshape(op: OpOverload, x: torch.Tensor, *options: Any) -> torch.Tensor:
    """The real kernel gives an axis of size 1 the extent of the next as its stride. Convs choose a layout by it."""
    result = op(x, *options)
    if not x.ndim or storage_id(result) != storage_id(x) or any(same_size(size, 0) for size in x.shape):
        return result
    strides, extent = list(result.stride()), x.stride(-1)
    for axis, size in reversed(list(enumerate(result.shape))):
        if same_size(size, 1):
            strides[axis] = extent
        extent = strides[axis] * size
    return result.as_strided(result.shape, strides)


def _flatten(x: torch.Tensor, *axes: int) -> torch.Tensor:
    """Flattening a single axis gives the tensor itself."""
    flatten = torch.ops.aten.flatten.using_ints
    return result if (result := flatten(x, *axes)).ndim == x.ndim else _reshape(flatten, x, *axes)


def _group_norm(x: torch.Tensor, *options: Any) -> torch.Tensor:
    result = torch.ops.aten.group_norm.default(x, *options)
    layout = suggest_memory_format(x) if x.is_cpu else torch.contiguous_format
    return result.contiguous(memory_format=layout)


def _pad(x: torch.Tensor, widths: Sequence[Any], mode: str = "constant", *value: Any) -> torch.Tensor:
    result = torch.ops.aten.pad.default(x, widths, mode, *value)
    if x.is_cpu and len(widths) >= 4 and mode in ("reflect", "replicate"):
        return result.contiguous(memory_format=suggest_memory_format(x))
    return result


def _batch_norm(x: torch.Tensor, *options: Any) -> torch.Tensor:
    """The fake kernel works through the formula, which takes a tenth of the time that a CNN takes to prepare."""
    (*per_channel, training), result = options[:5], x.new_empty(x.shape)
    fit = all(
        each is not None and each.is_cpu and same_shape(each.shape, x.shape[1:2]) for each in per_channel
    )
    if fit and not training and x.is_cpu and x.ndim > 1 and same_shape(x.stride(), result.stride()):
        return result
    result = torch.ops.aten.batch_norm.default(x, *options)
    if not x.is_cpu or (x.ndim in (4, 5) and has_order(x, [0, *range(2, x.ndim), 1])):
        return result
    return result.contiguous(memory_format=suggest_memory_format(x))


def recurrent_results(x: torch.Tensor, hx: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """Each step's output, with time outermost in memory, and the last states."""
    (*_, bidirectional, batch_first), states = options, leaves(hx)
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty((*steps.shape[:2], states[0].shape[2] * (2 if bidirectional else 1)))
    return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)


def is_too_long_to_unroll(length: Any) -> bool:
    """The fake kernel of a recurrent layer does so, which takes milliseconds a step and fixes a dynamic length."""
    return isinstance(length, torch.SymInt) or length > 8


def _recurrent(name: str, x: torch.Tensor, *options: Any) -> Any:
    is_long = is_too_long_to_unroll(x.shape[int(options[-1])])
    return (recurrent_results if is_long else getattr(torch.ops.aten, name).input)(x, *options)


_KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    **{f"aten::{name}.input": partial(_recurrent, name) for name in RECURRENT},
    "aten::batch_norm": _batch_norm,
    "aten::group_norm": _group_norm,
    "aten::log_sigmoid": lambda x: x.new_empty(x.shape) if x.is_cpu else torch.empty_like(x),
    "aten::pad": _pad,
    "aten::rrelu": lambda x, *options: torch.ops.aten.rrelu.default(x, *options).contiguous(),
    "aten::reshape": partial(_reshape, torch.ops.aten.reshape.default),
    "aten::unflatten.int": partial(_reshape, torch.ops.aten.unflatten.int),
    "aten::flatten.using_ints": _flatten,
    "mkldnn::_convolution_pointwise": _onednn_conv,
    "mkldnn::_convolution_pointwise.binary": lambda x, other, *rest: _onednn_conv(x, *rest),
    "mkldnn::_linear_pointwise": _onednn_linear,
    "mkldnn::_linear_pointwise.binary": lambda x, other, *rest: _onednn_linear(x, *rest),
    "mkl::_mkl_linear": lambda x, packed, *rest: _onednn_linear(x, *rest),
    "mkldnn::_reorder_convolution_weight": lambda weight, *rest: weight.new_empty(weight.shape),
    "mkldnn::_reorder_linear_weight": lambda weight, *rest: weight.new_empty(weight.shape),
    "mkl::_mkl_reorder_linear_weight": lambda weight, *rest: weight.new_empty(weight.shape),
}


def fake_kernel(op: OpOverload) -> Callable[..., Any]:
    return _KERNELS.get(op.name(), op)
