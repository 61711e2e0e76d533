"""The private torch APIs that fxfusion stands on, in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch._prims as prims
import torch.fx._lazy_graph_module as lazy_graph_module
import torch.fx.experimental._config as shape_config
import torch.nn.modules.module as nn_module
import torch.utils._pytree as pytree
from torch._C._dynamo.guards import TensorGuards
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source
from torch._library.custom_ops import CustomOpDef
from torch._library.fake_impl import FakeImplCtx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
)
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, GuardOnDataDependentSymNode
from torch.fx.graph import _PyTreeCodeGen as PyTreeCodeGen
from torch.fx.graph_module import _forward_from_src as forward_from_source
from torch.fx.node import _side_effectful_functions as side_effectful_functions
from torch.fx.passes.shape_prop import _extract_tensor_metadata as extract_tensor_metadata
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "SYMPY_INTERP",
    "CustomOpDef",
    "DataDependentOutputException",
    "DisableTorchFunction",
    "DisableTorchFunctionSubclass",
    "DynamicOutputShapeException",
    "FakeImplCtx",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "HigherOrderOperator",
    "Mod",
    "NewGuardError",
    "OpOverload",
    "OpOverloadPacket",
    "PyTreeCodeGen",
    "PythonMod",
    "PythonPrinter",
    "PythonReferenceAnalysis",
    "QuietMode",
    "TorchDispatchMode",
    "UnsupportedOperatorException",
    "any_autocast_enabled",
    "autocast_kept",
    "call_kernel",
    "copy_on_write",
    "dict_version",
    "dispatcher_op_names",
    "empty_strided_cpu",
    "enable_python_dispatcher",
    "extract_tensor_metadata",
    "forward_from_source",
    "function_modes",
    "graph_module_class",
    "has_global_hooks",
    "is_copy_on_write",
    "is_default_generator",
    "is_defined_in_python",
    "is_dispatcher_op",
    "is_dynamo_error",
    "is_fake",
    "is_functorch_wrapped",
    "is_jit_tracing",
    "is_observed",
    "is_traced",
    "lazy_graph_module",
    "modes_inserted",
    "new_guards",
    "nn_module",
    "prims",
    "pytree",
    "shape_config",
    "side_effectful_functions",
    "storage_id",
    "suggest_memory_format",
    "symbol_source",
    "sympy_interp",
    "takes_numbers_as_tensors",
    "without_autocast",
    "without_dispatch_modes",
]

DisableTorchFunction: Any = torch._C.DisableTorchFunction
DisableTorchFunctionSubclass: Any = torch._C.DisableTorchFunctionSubclass
without_autocast: Any = torch._C._DisableAutocast
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
is_jit_tracing = torch._C._is_tracing
is_copy_on_write: Any = torch._C._is_cow_tensor  # type: ignore[attr-defined]
copy_on_write = torch._lazy_clone
in_kernel_invocation_manager = torch._subclasses.fake_tensor.in_kernel_invocation_manager
dict_version: Any = torch._C._dynamo.guards.dict_version  # type: ignore[attr-defined]
any_autocast_enabled = torch._C._is_any_autocast_enabled
function_modes = torch.overrides._get_current_function_mode_stack
graph_module_class = lazy_graph_module._get_graph_module_cls
dispatcher_op_names = torch._C._dispatch_get_all_op_names
takes_numbers_as_tensors = torch._C._should_allow_numbers_as_tensors


class NewGuardError(RuntimeError):
    """A branch on a dynamic size does not go the same way for every input."""

    def __init__(self, cond: Any) -> None:
        super().__init__(f"{cond} does not go the same way for every input")
        self.cond = cond


def _refuse_guard(condition: Any, outcome: Any) -> None:
    raise NewGuardError(condition)


@contextmanager
def new_guards(env: Any, refused: bool) -> Iterator[None]:
    """A ShapeEnv calls ``_check_frozen`` just before it adds a guard, and caches nothing if that raises."""
    frozen, check = env.frozen, vars(env).get("_check_frozen")
    env.frozen, env._check_frozen = refused, _refuse_guard if refused else lambda *guard: None
    try:
        yield
    finally:
        env.frozen, env._check_frozen = frozen, check
        if check is None:
            del env._check_frozen


@contextmanager
def decided_by(env: Any, decide: Callable[[Any], bool | None]) -> Iterator[None]:
    """Inside, a branch on sizes that would need a guard goes as ``decide`` says, if that says anything."""
    own, evaluate = vars(env).get("evaluate_sym_node"), env.evaluate_sym_node

    def deciding(node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with new_guards(env, refused=True):
                return evaluate(node, *args, **kwargs)
        except NewGuardError:
            if node.pytype is bool and (answer := decide(node.expr)) is not None:
                return answer
        return evaluate(node, *args, **kwargs)

    env.evaluate_sym_node = deciding
    try:
        yield
    finally:
        env.evaluate_sym_node = own
        if own is None:
            del env.evaluate_sym_node


@contextmanager
def assumed_facts(env: Any, facts: Sequence[Any]) -> Iterator[None]:
    before, env.fxfusion_facts = facts_of(env), tuple(facts)
    try:
        yield
    finally:
        env.fxfusion_facts = before


def facts_of(env: Any) -> tuple[Any, ...]:
    """What is assumed for now, besides what the ShapeEnv itself knows."""
    return getattr(env, "fxfusion_facts", ())


def proves(env: Any, claim: Any) -> bool:
    facts = facts_of(env)
    return bool(
        env._maybe_evaluate_static(claim) or (facts and env._maybe_evaluate_static(claim, axioms=facts))
    )


def note_no_donated_buffers() -> None:
    """With donation off AOTAutograd leaves this list None, which its backward takes for a list with entries."""
    torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]


def is_dispatcher_op(op: OpOverload) -> bool:
    """False for the TorchScript-only overloads that share a packet with real ops."""
    return torch._C._dispatch_has_kernel(op.name())


def is_defined_in_python(op: OpOverload) -> bool:
    return bool(op._defined_in_python)


def is_default_generator(generator: torch.Generator) -> bool:
    return generator._cdata == torch.default_generator._cdata  # type: ignore[attr-defined]


def call_kernel(op: OpOverload, tensors: Sequence[torch.Tensor], args: Any, kwargs: Any) -> Any:
    """Goes straight to the kernel for these operands, so that a dispatch mode sees only the ops inside it."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    for tensor in tensors:
        keys = keys | torch._C._dispatch_keys(tensor)
    kernels = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return op.redispatch(keys & kernels, *args, **kwargs)


class QuietMode(TorchDispatchMode):
    """A mode that records nothing, so that compiled code may run under it.

    It leaves alone the flags that other modes set for all threads, which two threads can leave set for good.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


@contextmanager
def modes_inserted(modes: Sequence[Any], depth: int) -> Iterator[None]:
    """Puts function modes where they would be had they been entered when the stack was ``depth`` deep."""
    stack = function_modes()
    try:
        _restack([*stack[:depth], *modes, *stack[depth:]])
        yield
    finally:
        _restack([mode for mode in function_modes() if mode not in modes])


def _restack(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def storage_users(storage: torch.UntypedStorage) -> int:
    """The tensors that use it, and one for its Python object."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def likeness(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test of whether tensors have these types, dispatch keys, dtypes, devices, sizes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


_is_included, _PRE_DISPATCH = (
    torch._C._dispatch_tls_is_dispatch_key_included,
    torch._C.DispatchKey.PreDispatch,
)


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Inside, no mode sees an op, and it runs as in eager."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisablePythonDispatcher():
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Hides work from dispatch modes and from torch.jit.trace."""
    state = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        with without_dispatch_modes():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_traced() -> bool:
    """True under a tracer, a transform of torch.func, forward-mode gradients or a dispatch mode that records."""
    return bool(
        is_jit_tracing()
        or (
            torch._C._len_torch_dispatch_stack()
            and not all(isinstance(mode, QuietMode) for mode in _get_current_dispatch_mode_stack())
        )
        or _is_included(_PRE_DISPATCH)
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


@contextmanager
def autocast_kept() -> Iterator[None]:
    """A graph of Dynamo's enters autocast with plain calls, so it stays entered if the graph stops half way."""
    devices = "cpu", *([device.type] if (device := torch.accelerator.current_accelerator()) else [])
    before = [(name, torch.is_autocast_enabled(name), torch.get_autocast_dtype(name)) for name in devices]
    depth = torch.autocast_increment_nesting()
    try:
        yield
    finally:
        while (left := torch.autocast_decrement_nesting()) >= depth:
            pass
        if not left:
            torch.clear_autocast_cache()
        for name, enabled, dtype in before:
            torch.set_autocast_enabled(name, enabled)
            torch.set_autocast_dtype(name, dtype)


def is_observed() -> bool:
    """Likewise, or under any other mode that sees each op."""
    return is_traced() or torch._C._is_torch_function_mode_enabled()


def has_global_hooks() -> bool:
    return bool(nn_module._global_forward_hooks or nn_module._global_forward_pre_hooks)


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, on any device."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def symbol_source(name: str) -> Source:
    # Importing Dynamo takes seconds, and static graphs never need it.
    from torch._dynamo.source import LocalSource

    return LocalSource(name)


def is_dynamo_error(error: object) -> bool:
    from torch._dynamo.exc import TorchDynamoException  # slow to import

    return isinstance(error, TorchDynamoException)
