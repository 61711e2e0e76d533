"""The calls that are written by hand, because they peek at shapes or have no schema of their own."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from fxfusion.capturing.binding import kind_of
from fxfusion.ir.value import NotKnown, Value

aten = torch.ops.aten

OPERATORS: dict[Callable[..., Any], str] = {
    operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.truediv: "div",
    operator.floordiv: "floor_divide", operator.mod: "remainder", operator.pow: "pow", pow: "pow",
    operator.matmul: "matmul", operator.and_: "bitwise_and", operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor", operator.lshift: "__lshift__", operator.rshift: "__rshift__",
    operator.lt: "lt", operator.le: "le", operator.gt: "gt", operator.ge: "ge", operator.eq: "eq",
    operator.ne: "ne", operator.neg: "neg", operator.pos: "positive", operator.abs: "abs", abs: "abs",
    operator.invert: "bitwise_not", operator.iadd: "add_", operator.isub: "sub_", operator.imul: "mul_",
    operator.itruediv: "div_", operator.ifloordiv: "floor_divide_", operator.imod: "remainder_",
    operator.ipow: "pow_", operator.imatmul: "matmul", operator.iand: "bitwise_and_",
    operator.ior: "bitwise_or_", operator.ixor: "bitwise_xor_",
}  # fmt: skip
# What `number <op> tensor` calls on the tensor.
REFLECTED = {
    "add": "add",
    "mul": "mul",
    "sub": "rsub",
    "eq": "eq",
    "ne": "ne",
    "lt": "gt",
    "le": "ge",
    "gt": "lt",
    "ge": "le",
}
PROPERTIES = {
    "T": "numpy_T",
    "mT": "mT",
    "H": "matrix_H",
    "mH": "mH",
    "real": "real",
    "imag": "imag",
    "data": "detach",
}
CASTS = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8,
    "bool": torch.bool,
}  # fmt: skip


def _kind(item: Any) -> str:
    return kind_of(item.node if isinstance(item, Value) else item)


def cast(x: Any, *args: Any, non_blocking: bool = False, copy: bool = False, **options: Any) -> Any:
    """``Tensor.to``. A cast that is known to do nothing gives ``x`` itself, as it does in eager mode."""
    flags = []
    for item in (*args, *(options.pop(name) for name in ("other", "tensor") if name in options)):
        kind = _kind(item)
        if kind in ("tensor", "any"):
            options |= {"dtype": item.dtype, "device": item.device}
        elif kind == "bool":
            flags.append(item)
        elif kind != "none":
            options["device" if kind in ("str", "int") else kind] = item
    non_blocking, copy = flags + [non_blocking, copy][len(flags) :]
    dtype, device, layout = options.get("dtype"), options.get("device"), options.get("memory_format")
    device = torch.device(device) if isinstance(device, (str, int)) else device
    layout = None if layout is torch.preserve_format else layout
    if (val := x.node.meta.get("val")) is not None and not isinstance(dtype, Value):
        if (
            isinstance(device, torch.device)
            and device.type == val.device.type
            and device.index in (None, val.device.index)
        ):
            device = None
        dtype = dtype or val.dtype
        if dtype == val.dtype and device is None and layout is None and not copy:
            return x
    if device is None and dtype is not None:
        return aten.to.dtype(x, dtype, non_blocking, copy, layout)
    return aten.to.dtype_layout(
        x, dtype=dtype, device=device, non_blocking=non_blocking, copy=copy, memory_format=layout
    )


def _type(x: Any, dtype: Any = None) -> Any:
    if _kind(dtype) != "dtype":
        raise NotKnown("Tensor.type is a cast only when it is given a dtype")
    return cast(x, dtype)


METHODS: dict[str, Callable[..., Any]] = {
    "to": cast,
    "type": _type,
    "type_as": lambda x, other: cast(x, other),
    "cpu": lambda x: cast(x, "cpu"),
    "view_as": lambda x, other: aten.reshape.default(x, other.shape),
    "reshape_as": lambda x, other: aten.reshape.default(x, other.shape),
    "expand_as": lambda x, other: aten.expand.default(x, other.shape),
    "where": lambda x, condition, other: torch.where(condition, x, other),
    "polygamma": lambda x, n: torch.polygamma(n, x),
    **{name: lambda x, dtype=dtype, **options: cast(x, dtype, **options) for name, dtype in CASTS.items()},
}


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    cudnn = torch.backends.cudnn.enabled
    return aten.batch_norm.default(
        input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn
    )


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Any:
    statistics = running_mean, running_var, use_input_stats, momentum
    return aten.instance_norm.default(input, weight, bias, *statistics, eps, torch.backends.cudnn.enabled)


def _group_norm(input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    return aten.group_norm.default(input, num_groups, weight, bias, eps, torch.backends.cudnn.enabled)


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Any:
    return (aten.dropout_ if inplace else aten.dropout).default(input, p, training)


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    ranks = {"nearest": None, "nearest-exact": None, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
    if mode not in ranks or recompute_scale_factor or antialias:
        raise NotKnown("this form of interpolate needs shapes")
    given = scale_factor if size is None else size
    rank = len(given) if isinstance(given, (tuple, list)) else ranks[mode]
    amounts = [given] * (rank or 2) if _kind(given) in ("int", "float") else given
    name = f"{'_upsample_nearest_exact' if mode == 'nearest-exact' else f'upsample_{mode}'}{rank or 2}d"
    corners = [] if ranks[mode] is None else [False if align_corners is None else align_corners]
    sizes, scales = (None, amounts) if size is None else (amounts, None)
    result = getattr(aten, name).vec(input, sizes, *corners, scales)
    if rank is None:
        result.node.meta["any_rank"] = True
    return result


# A model keeps such a call as it is until it has shapes, but a pattern never gets any.
IN_PATTERNS: dict[Callable[..., Any], Callable[..., Any]] = {F.interpolate: _interpolate}
FUNCTIONALS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.batch_norm: _batch_norm,
    F.instance_norm: _instance_norm,
    F.group_norm: _group_norm,
    F.dropout: _dropout,
}


def _convolution(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = weight.node.meta["val"].ndim - 2 if weight.is_tensor else len(stride)
    if transposed:
        return getattr(aten, f"conv_transpose{rank}d")(
            x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return getattr(aten, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


def _softmax(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim, half_to_float: op(x, dim, torch.float32 if half_to_float else None)


# A view becomes a reshape, which gives the same view where one exists and still works once strides have changed.
OPS: dict[Any, Callable[..., Any]] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.alias.default: lambda x: x,
    aten.lift_fresh_copy.default: aten.clone.default,
    aten.lift_fresh.default: aten.clone.default,
    aten._assert_tensor_metadata.default: lambda *args, **kwargs: None,
    aten.convolution.default: _convolution,
    aten._softmax.default: _softmax(aten.softmax.int),
    aten._log_softmax.default: _softmax(aten.log_softmax.int),
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_numel.default: lambda x: x.numel(),
    **{
        getattr(aten, name).default: METHODS[name]
        for name in ("type_as", "view_as", "reshape_as", "expand_as")
    },
}


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def subscript(x: Any, index: Any, role: str) -> Any:
    """``x[index]`` as ATen ops."""
    view, tensors = _sliced(x, index, role)
    return aten.index.Tensor(view, tensors) if tensors else view


def assign(x: Any, index: Any, item: Any, role: str) -> None:
    """``x[index] = item`` as ATen ops."""
    view, tensors = _sliced(x, index, role)
    if _kind(item) in ("int", "float", "bool") and not tensors:
        aten.fill_.Scalar(view, item)
    elif _kind(item) != "tensor" or not (role == "pattern" or _is_assigned_as_it_is(view, tensors, item)):
        raise NotKnown("this assignment has no single op")
    elif tensors:
        aten.index_put_.default(view, tensors, item)
    else:
        aten.copy_.default(view, item)


def _is_assigned_as_it_is(view: Any, tensors: list[Any], item: Any) -> bool:
    """torch drops the item's leading axes of size 1, and moves one from another device."""
    target, source = _val(view), _val(item)
    indices = [_val(each) for each in tensors if each is not None]
    if any(val is None for val in (target, source, *indices)) or source.device != target.device:
        return False
    ranks = [1 if val.dtype == torch.bool else val.ndim for val in indices]
    taken = sum(val.ndim if val.dtype == torch.bool else 1 for val in indices)
    return bool(source.ndim <= target.ndim - taken + max(ranks, default=0)) and all(
        val.ndim for val in indices
    )


def _val(item: Any) -> Any:
    return item.node.meta.get("val") if isinstance(item, Value) else item


def _sliced(x: Any, index: Any, role: str) -> tuple[Any, list[Any]]:
    """The view that an index takes, and the tensors that it has for the axes of that view.

    Axes after an ellipsis count from the end, so that no rank is needed.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    given = [item for item in items if _kind(item) == "tensor"]
    if given and not all(_is_whole(item) or _kind(item) == "tensor" for item in items):
        items = _without_ellipsis(x, items, given, role)
    axis, tensors = 0, {}
    for position, item in enumerate(items):
        if item is Ellipsis:
            axis = -sum(later is not None for later in items[position + 1 :]) - 1
            continue
        from_end = any(earlier is Ellipsis for earlier in items[:position])
        if item is None:
            x = aten.unsqueeze.default(x, axis)
            axis += not from_end
        elif isinstance(item, slice):
            bounds = zip((item.start, item.stop, item.step), (0, sys.maxsize, 1))
            start, end, step = (default if bound is None else bound for bound, default in bounds)
            if "tensor" in map(_kind, (start, end, step)):
                raise NotKnown("a slice by a tensor depends on data")
            x = aten.slice.Tensor(x, axis + from_end, start, end, step)
            axis += 1
        elif _kind(item) == "int":
            x = aten.select.int(x, axis + from_end, item)
            axis += from_end
        elif _kind(item) == "tensor":
            tensors[axis] = item
            axis += 1
        else:
            raise NotKnown(f"an index of kind {_kind(item)} has no single op")
    return x, [tensors.get(place) for place in range(max(tensors, default=-1) + 1)]


def _without_ellipsis(x: Any, items: list[Any], tensors: list[Any], role: str) -> list[Any]:
    """Beside other indices, each tensor must take one axis and be no single number."""
    vals, has_ellipsis = [*map(_val, tensors)], any(item is Ellipsis for item in items)
    if role == "pattern" and not has_ellipsis:
        return items
    if _val(x) is None or any(
        val is None or not val.ndim or (val.element_size() == 1 and val.ndim > 1) for val in vals
    ):
        raise NotKnown("these tensor indices mixed with other indices have no single op")
    spare = _val(x).ndim - sum(item is not None and item is not Ellipsis for item in items)
    return [each for item in items for each in ([slice(None)] * spare if item is Ellipsis else [item])]


def _group_name(group: Any, async_op: bool) -> Any:
    """A pattern's parameter may stand for it."""
    if async_op:
        raise NotKnown("a collective with async_op=True gives a handle, which no graph holds")
    if (group := dist.group.WORLD if group is None else group) is None:
        raise NotKnown("there is no process group yet; give the pattern a parameter `group: str`")
    return group if isinstance(group, (str, Value)) else group.group_name


def _reduction(op: Any) -> Any:
    return op if isinstance(op, Value) else ("sum" if op is None else str(op)).rpartition(".")[2].lower()


def _collect_into(out: Any, name: str, *args: Any) -> None:
    """As torch's own tracers record a collective that writes."""
    functional = torch.ops._c10d_functional
    out.copy_(functional.wait_tensor(getattr(functional, name)(*args)))


def _all_reduce(x: Any, op: Any = None, group: Any = None, async_op: bool = False) -> None:
    _collect_into(x, "all_reduce", x, _reduction(op), _group_name(group, async_op))


def _all_gather(out: Any, x: Any, group: Any = None, async_op: bool = False) -> None:
    _collect_into(out, "all_gather_into_tensor", x, out.shape[0] // x.shape[0], _group_name(group, async_op))


def _reduce_scatter(out: Any, x: Any, op: Any = None, group: Any = None, async_op: bool = False) -> None:
    ranks = x.shape[0] // out.shape[0]
    _collect_into(out, "reduce_scatter_tensor", x, _reduction(op), ranks, _group_name(group, async_op))


_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "all_reduce": _all_reduce,
    "all_gather_into_tensor": _all_gather,
    "all_gather_single": _all_gather,
    "reduce_scatter_tensor": _reduce_scatter,
    "reduce_scatter_single": _reduce_scatter,
}
# A torch has the older or both names, or none if it was built without them.
COLLECTIVES = {getattr(dist, name): spell for name, spell in _COLLECTIVES.items() if hasattr(dist, name)}
