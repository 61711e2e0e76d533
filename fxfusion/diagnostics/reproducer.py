"""Writes a failed comparison as a script that needs neither the model nor the pass."""

from __future__ import annotations

import io
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxfusion.diagnostics.program import Program
from fxfusion.diagnostics.trial import Trial
from fxfusion.errors import first_line
from fxfusion.ir import effects
from fxfusion.ir.constants import has_data
from fxfusion.ir.literals import leaves
from fxfusion.support.safe_code import is_name, member
from fxfusion.support.torch_internals import HigherOrderOperator, OpOverload, OpOverloadPacket

_MAX_INLINE_ELEMENTS = 1024
_MODULES = ("torch", "operator", "math", "builtins", "fxfusion")  # what a script may import
_GLOBALS = (*_MODULES, "VALUES", "copied")


def write_reproducer(trial: Trial, values: Sequence[Any], folder: Path | None) -> str:
    """Small tensors stand in the script. Others go into a file in ``folder``, or in the temporary one."""
    script = _Script()
    old_inputs = [script.value(value) for value in values]
    new_inputs = [old_inputs[index] for index in trial.new_operands]
    functions = [script.function("before", trial.old), script.function("after", trial.new)]
    lines = [
        *(f"import {module}" for module in sorted(script.modules)),
        "from fxfusion.diagnostics.observation import copied",
        "from fxfusion.support.comparison import difference, drift",
        *functions,
        "",
        "",
        *script.definitions(folder),
        *(f"torch.autocast({device!r}, {dtype}).__enter__()" for device, dtype in trial.old.autocast.items()),
        "torch.manual_seed(0)",
        f"expected = before(*copied([{', '.join(old_inputs)}]))",
        "torch.manual_seed(0)",
        f"actual = after({', '.join(new_inputs)})",
        f"problem = difference(expected, actual, {trial.tolerance!r}, {trial.steps})",
        "assert problem is None, problem",
        f"assert max(map(drift, expected, actual)) <= {trial.allowed_drift()!r}, 'the error in the L2 norm'",
    ]
    return "\n".join(lines) + "\n"


class _Script:
    def __init__(self) -> None:
        self.modules = {"torch"}
        self._held: list[Any] = []

    def value(self, item: Any) -> str:
        self._held.append(item)
        return f"VALUES[{len(self._held) - 1}]"

    def definitions(self, folder: Path | None) -> list[str]:
        if all(map(_is_small, leaves(self._held))):
            return ["VALUES = [", *(f"    {self._literal(item)}," for item in self._held), "]"]
        # A weight that oneDNN has packed can be saved only in its plain form, which its kernels take too.
        plain = [x.to_dense() if torch.is_tensor(x) and x.is_mkldnn else x for x in self._held]
        try:
            path = _saved(plain, folder)
        except Exception as error:  # the failure that the script is about matters more
            return [f"raise SystemExit({f'The values could not be saved: {first_line(error)}'!r})"]
        return [f"VALUES = torch.load({path!r}, weights_only=False)"]

    def function(self, name: str, program: Program) -> str:
        lines = ["", "", f"def {name}({', '.join(map(_local, program.inputs))}):"]
        for node in program.fx.nodes:
            if node.op == "get_attr":
                lines.append(f"    {_local(node)} = {self.value(program.attributes[str(node.target)])}")
            elif effects.is_call(node):
                lines.append(f"    {_local(node)} = {self._call(node, program)}")
        return "\n".join([*lines, f"    return {self._literal(program.outputs)}"])

    def _call(self, node: fx.Node, program: Program) -> str:
        args = [self._literal(arg) for arg in node.args]
        args += [
            f"{key}={self._literal(item)}" if is_name(key) else f"**{self._literal({key: item})}"
            for key, item in node.kwargs.items()
        ]
        target: Any = node.target
        if node.op == "call_method":
            callee = f"getattr({args.pop(0)}, {target!r})"
        elif node.op == "call_module":
            callee = self.value(program.attributes[target])
        elif isinstance(target, (OpOverload, OpOverloadPacket)):
            callee = member("torch.ops", str(target))
        elif isinstance(target, HigherOrderOperator):
            callee = member("torch.ops.higher_order", target.name())
        elif hasattr(target, "__objclass__"):
            callee = f"torch.Tensor.{target.__name__}"
        elif (module := target.__module__.removeprefix("_")).partition(".")[0] in _MODULES:
            self.modules.add(module)
            callee = member(module, target.__name__)
        else:
            callee = self.value(target)
        return f"{callee}({', '.join(args)})"

    def _literal(self, item: Any) -> str:
        if isinstance(item, fx.Node):
            return _local(item)
        if isinstance(item, torch.Tensor):
            elements = self._literal(item.flatten().tolist())
            text = f"torch.tensor({elements}, dtype={item.dtype}, device={str(item.device)!r})"
            return f"{text}.reshape({list(item.shape)})"
        if isinstance(item, list):
            return f"[{', '.join(map(self._literal, item))}]"
        if isinstance(item, tuple):
            return f"({''.join(f'{self._literal(each)}, ' for each in item).rstrip()})"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{key!r}: {self._literal(each)}' for key, each in item.items())}}}"
        if isinstance(item, slice):
            return f"slice{self._literal((item.start, item.stop, item.step))}"
        if isinstance(item, torch.device):
            return f"torch.device({str(item)!r})"
        return f"float({str(item)!r})" if isinstance(item, float) and not math.isfinite(item) else repr(item)


def _local(node: fx.Node) -> str:
    """A name from the model must not hide one of the script's."""
    is_safe = re.fullmatch(r"\w+", node.name, re.ASCII) and node.name not in _GLOBALS
    return node.name if is_safe else f"value_{node.name.encode().hex()}"


def _saved(values: list[Any], folder: Path | None) -> str:
    content = io.BytesIO()  # torch's own writer does not survive a full disk
    torch.save(values, content)
    descriptor, path = tempfile.mkstemp(prefix="reproducer_", suffix=".pt", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(content.getbuffer())
    except BaseException:
        Path(path).unlink()
        raise
    return path


def _is_small(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        # A list of elements does not hold strides, which may be what the rewrite gets wrong.
        return has_data(item) and item.numel() <= _MAX_INLINE_ELEMENTS and item.is_contiguous()
    return item is None or isinstance(item, (bool, int, float, torch.dtype, torch.device))
