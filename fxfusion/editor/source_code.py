"""Reads from a model's bytecode what no proxy gets to see."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from fxfusion.support.reach import names_in


def is_torchs(function: Any) -> bool:
    return str(function.__module__).partition(".")[0] == "torch"


def code_of_forward(module: nn.Module) -> set[CodeType]:
    """That of `forward`, and of the methods, properties and neighbouring functions that it names."""
    found: set[CodeType] = set()
    pending: list[Any] = [module.forward]
    for item in pending:
        function = item.fget if isinstance(item, property) else item
        function = (
            function.__func__ if inspect.ismethod(function) or type(function) is staticmethod else function
        )
        if type(function) is not FunctionType:
            continue
        function = inspect.unwrap(function)
        if type(function) is FunctionType and not is_torchs(function) and function.__code__ not in found:
            found.add(function.__code__)
            used, words = names_in(function.__code__)
            pending += [inspect.getattr_static(module, word, None) for word in words]
            helpers = (function.__globals__.get(name) for name in used)
            pending += [
                f for f in helpers if type(f) is FunctionType and f.__globals__ is function.__globals__
            ]
    return found


def words_of_forward(module: nn.Module) -> set[str]:
    """Every name of an attribute that `forward` may read."""
    return {word for code in code_of_forward(module) for word in names_in(code)[1]}


def compares_type_with_tensor(module: nn.Module) -> bool:
    """`type(x) is Tensor` is false for a proxy, and does not ask it."""
    return any(map(_compares_type, code_of_forward(module)))


@functools.lru_cache(maxsize=1024)
def _compares_type(code: CodeType) -> bool:
    steps = [*dis.get_instructions(code)] if {"type", "Tensor"} <= {*code.co_names} else []
    tensors = {_start(step)[0] for step in steps if step.argval == "Tensor"}
    return any(
        step.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
        and _leading_globals(code).get(step.offset) == "type"
        and _start(step)[0] in tensors
        for step in steps
    )


def is_asking(frame: FrameType, question: str) -> bool:
    """Whether the model's own code, and not torch's, is calling this built-in function at this moment."""
    while frame.f_back and frame.f_code.co_name == "__instancecheck__" and not _calls(frame, question):
        frame = frame.f_back  # a metaclass that passes the question on
    caller = frame.f_back if frame.f_back and frame.f_code is torch.is_tensor.__code__ else frame
    if str(caller.f_globals.get("__name__")).partition(".")[0] in ("torch", "fxfusion"):
        return False
    return _calls(frame, question)


def _calls(frame: FrameType, name: str) -> bool:
    return _leading_globals(frame.f_code).get(frame.f_lasti) == name


def _start(step: dis.Instruction) -> tuple[Any, Any]:
    assert step.positions is not None
    return step.positions.lineno, step.positions.col_offset


@functools.lru_cache(maxsize=1024)
def _leading_globals(code: CodeType) -> dict[int, str]:
    """By the offset of each instruction: the global name with which its expression begins."""
    steps = [*dis.get_instructions(code)]
    loads = {_start(step): step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return {step.offset: loads[_start(step)] for step in steps if _start(step) in loads}
