"""What the schema of an op must be like for it to join a family, since passes read all members alike."""

from __future__ import annotations

from fxfusion.ir.ops import Parameter, parameters
from fxfusion.support.torch_internals import OpOverload

_INPUT = {"input": "Tensor"}
_CONV = _INPUT | {"weight": "Tensor", "bias": "Tensor", "stride": "List[int]", "padding": "List[int]"}
# Passes make new calls from these, so another argument would be lost.
_ALL_ARGUMENTS: dict[str, dict[str, str]] = {
    "ops.CONV": _CONV | {"dilation": "List[int]", "groups": "int"},
    "ops.CONV_TRANSPOSE": _CONV | {"output_padding": "List[int]", "groups": "int", "dilation": "List[int]"},
    "ops.DROPOUT": _INPUT | {"p": "float", "train": "bool"},
}
_NAMED_ARGUMENTS = {
    "ops.RESHAPE": (),
    "ops.TRANSPOSE": (),
    "ops.REPEAT": (),
    "ops.SPLIT": ("dim",),
    "ops.REDUCTION": ("dim", "keepdim"),
}


def what_is_lacking(op: OpOverload, family: str) -> str | None:
    """What a member of the family must do, if this op does not."""
    given = parameters(op)
    tensors = [each for each in given if "Tensor" in each.kind]
    on_one_tensor = tensors == list(given[:1]) and [each.kind for each in tensors] == ["Tensor"]
    if family == "ops.COMMUTATIVE":
        return None if len(given) > 1 else "take two operands"
    if family == "ops.ACTIVATION" and not on_one_tensor:
        return "take one tensor, as its first argument"
    if family in ("ops.ACTIVATION", "ops.POINTWISE"):
        if not tensors or any(each.kind != "Tensor" or each.keyword_only for each in tensors):
            return "take its tensors one by one, and by position"
        return None if op._schema.is_mutable or _gives_one_tensor(op) else "return one tensor"
    if family in _ALL_ARGUMENTS:
        wanted = _ALL_ARGUMENTS[family]
        if [(_name(each), each.kind.replace("SymInt", "int")) for each in given] != list(wanted.items()):
            return f"take just ({', '.join(f'{name}: {kind}' for name, kind in wanted.items())})"
    elif family in _NAMED_ARGUMENTS:
        if not on_one_tensor or _name(given[0]) != "input":
            return "take one tensor, as its first argument, named input"
        if missing := [name for name in _NAMED_ARGUMENTS[family] if name not in map(_name, given)]:
            return f"have an argument named {missing[0]}"
    else:
        return None
    if op._schema.is_mutable or any(each.keyword_only for each in given):
        return "write to nothing, and take every argument by position"
    if family == "ops.SPLIT":
        return "return several tensors" if _gives_one_tensor(op) else None
    return None if family == "ops.REDUCTION" or _gives_one_tensor(op) else "return one tensor"


def _name(parameter: Parameter) -> str:
    return "input" if parameter.name == "self" else parameter.name


def _gives_one_tensor(op: OpOverload) -> bool:
    return [str(result.type) for result in op._schema.returns] == ["Tensor"]
