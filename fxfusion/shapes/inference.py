"""Infers one call at a time on fake tensors, memoised by op, descs and literals."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols, free_unbacked_symbols

from fxfusion.errors import InferShapeError, first_line
from fxfusion.ir.desc import describe
from fxfusion.ir.literals import SYMBOLIC, exact_key, leaves, map_leaves
from fxfusion.ir.ops import target_name
from fxfusion.shapes import rules
from fxfusion.shapes.lifting import lifted
from fxfusion.shapes.symbols import Symbols, quietly
from fxfusion.support import torch_internals
from fxfusion.support.interrupts import interrupts_deferred
from fxfusion.support.torch_internals import FakeTensor, FakeTensorMode, NewGuardError, OpOverload, storage_id

_UNKNOWABLE = (
    torch_internals.DataDependentOutputException,
    torch_internals.DynamicOutputShapeException,
    torch_internals.GuardOnDataDependentSymNode,
    torch_internals.UnsupportedOperatorException,
    NotImplementedError,
)
_RANK_VARIES = "its rank depends on whether a dynamic size is 1"


class CannotInfer(InferShapeError):
    """The call may be fine, but fake tensors cannot tell what it gives."""


class ShapeInference:
    """Equal descs share one fake tensor, so fakes say nothing about aliasing and must never be changed."""

    def __init__(self, mode: FakeTensorMode | None = None) -> None:
        if mode is None or mode.shape_env is None:
            mode = FakeTensorMode(
                shape_env=ShapeEnv(duck_shape=False, specialize_zero_one=False), allow_non_fake_inputs=True
            )
            # Its cache would keep results that were reached with guards suppressed.
            mode.cache_enabled = False
            self.borrowed = False
        else:
            self.borrowed = True
        assert mode.shape_env is not None
        self.mode = mode
        self.symbols = Symbols(mode.shape_env)
        self._fakes: dict[Hashable, torch.Tensor] = {}
        self.results: MutableMapping[Hashable, tuple[Any, bool]] = {}

    @property
    def is_dynamic(self) -> bool:
        return bool(self.symbols.env.var_to_range)

    def empty(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: Any
    ) -> torch.Tensor:
        key = (exact_key(shape), exact_key(strides), dtype, torch.device(device))
        if key not in self._fakes:
            with (
                interrupts_deferred(),
                torch_internals.DisableTorchFunction(),
                self.mode,
                self.symbols.unguarded(),
            ):
                self._fakes[key] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return self._fakes[key]

    def dense(
        self, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype, device: Any
    ) -> torch.Tensor:
        """A fake tensor with these axes from outermost to innermost."""
        strides: list[Any] = [1] * len(shape)
        for outer, inner in reversed(list(itertools.pairwise(order))):
            strides[outer] = strides[inner] * shape[inner]
        return self.empty(shape, strides, dtype, device)

    def fake(self, val: Any) -> Any:
        """The shared fake for a real or fake tensor. None for the kinds of tensor that are not modelled."""
        if not isinstance(val, torch.Tensor):
            return val
        with torch_internals.DisableTorchFunction():
            if (
                val.layout != torch.strided
                or val.is_quantized
                or val.is_nested
                or hasattr(val, "__tensor_flatten__")
            ):
                return None
            return self.empty(val.shape, val.stride(), val.dtype, val.device)

    def infer(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        autocast: Mapping[str, torch.dtype],
        may_guard: bool,
    ) -> tuple[Any, bool]:
        """The fake result of a call, and whether it shares memory with an operand.

        With ``may_guard`` a call that holds only for some dynamic sizes narrows the sizes that the finished
        module accepts. Without it, such a call is an error.
        """
        key = (function, exact_key(args), exact_key(kwargs) if kwargs else None, *autocast.items())
        if key in self.results:
            return self.results[key]
        try:
            with interrupts_deferred(), torch_internals.DisableTorchFunction(), quietly():
                result, aliases = self._infer(
                    function, args, kwargs, autocast, may_guard and not self.borrowed
                )
                result = map_leaves(result, self.fake)
                if self.is_dynamic:
                    self._check_rank(function, args, kwargs, autocast, result)
        except Exception as error:
            raise self._failure(function, args, kwargs, error) from error
        if self.is_dynamic and (fresh := _unbacked(result) - _unbacked((args, kwargs))):
            if not self.borrowed:
                self.symbols.count_from_zero(fresh)
            # Equal descs do not mean equal data: make torch forget the size that it made up for this call.
            self.mode.epoch += 1
        elif isinstance(function, OpOverload):
            self.results[key] = result, aliases
        return result, aliases

    def _check_rank(self, function: Any, args: Any, kwargs: Any, autocast: Any, result: Any) -> None:
        """Fake kernels take a dynamic size for more than 1 and leave no guard, so a squeeze seems to keep it.

        A result whose rank varies gets no desc. The call then runs as it is, and no pass reasons about it.
        """
        if rules.is_squeeze(function) and any(map(rules.is_sometimes_one, rules.squeezed_sizes(args))):
            raise NotImplementedError(_RANK_VARIES)
        is_aten = isinstance(function, OpOverload) and function.namespace == "aten"
        if is_aten or self.borrowed or _unbacked((args, kwargs)):
            return
        # Other code may squeeze inside.
        dynamic = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
        if sizes := self.symbols.smallest(set(free_symbols(dynamic))):
            try:
                small, _ = self._run(
                    function, self.with_sizes(args, sizes), self.with_sizes(kwargs, sizes), autocast
                )
            except Exception:
                return  # it will fail on such an input too, with its own error
            ranks = [[getattr(x, "ndim", None) for x in leaves(each)] for each in (small, result)]
            if len(ranks[0]) == len(ranks[1]) and ranks[0] != ranks[1]:
                raise NotImplementedError(_RANK_VARIES)

    def _failure(self, function: Any, args: Any, kwargs: Any, error: Exception) -> InferShapeError:
        name = target_name(function).rpartition(".")[2]
        given = ", ".join(
            describe(leaf, self.symbols.names) for leaf in leaves((args, kwargs)) if torch.is_tensor(leaf)
        )
        problem = self.symbols.named(first_line(error))
        if isinstance(error, NewGuardError):
            return CannotInfer(f"{name}({given}) is not valid for all sizes: {self.symbols.unproven(error)}")
        if isinstance(error, _UNKNOWABLE) or "fake impl" in str(error):
            return CannotInfer(f"the shape of {name}({given}) cannot be inferred: {problem}")
        return InferShapeError(f"{name}({given}) rejects its shapes or dtypes: {problem}")

    def _infer(
        self, function: Any, args: Any, kwargs: Any, autocast: Any, may_guard: bool
    ) -> tuple[Any, bool]:
        if not self.is_dynamic:
            return self._run(function, args, kwargs, autocast)
        if not autocast and (found := lifted(function, args, kwargs)):
            rules.check_operands(function, args, autocast=False)
            return self.empty(found.shape, found.strides, found.dtype, found.device), found.offset is not None
        env = self.symbols.env
        try:
            with torch_internals.new_guards(env, refused=True):
                return self._run(function, args, kwargs, autocast)
        except NewGuardError:
            # Most guards only choose a kernel or a stride. Those that decide the result's shape show themselves
            # when the call is tried with other sizes.
            with self.symbols.unguarded():
                outcome = self._run(function, args, kwargs, autocast)
            picks_kernel = target_name(function) in rules.CONVOLUTIONS
            if picks_kernel or self._holds_elsewhere(function, args, kwargs, autocast, outcome[0]):
                return outcome
            if not may_guard:
                raise
        return self._run(function, args, kwargs, autocast)

    def _run(self, function: Any, args: Any, kwargs: Any, autocast: Any) -> tuple[Any, bool]:
        with ExitStack() as stack:
            stack.enter_context(self.mode)
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.symbols.env.ignore_fresh_unbacked_symbols())
            if self.is_dynamic:
                stack.enter_context(torch_internals.enable_python_dispatcher())
                stack.enter_context(torch_internals.shape_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
            for device_type, dtype in autocast.items():
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            if not isinstance(function, OpOverload) or function._schema.is_mutable:
                args, kwargs = map_leaves(
                    (args, kwargs), lambda x: x.detach() if isinstance(x, FakeTensor) else x
                )
            if isinstance(function, OpOverload):
                rules.check_operands(function, args, bool(autocast))
                function = rules.fake_kernel(function)
            result = function(*args, **kwargs)
        given = {storage_id(leaf) for leaf in leaves((args, kwargs)) if torch.is_tensor(leaf)}
        return result, any(storage_id(leaf) in given for leaf in leaves(result) if torch.is_tensor(leaf))

    def _holds_elsewhere(self, function: Any, args: Any, kwargs: Any, autocast: Any, result: Any) -> bool:
        dynamic = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
        if _unbacked((dynamic, result)) or not isinstance(function, OpOverload):
            return False
        for sizes in self.symbols.other_examples(set(free_symbols(dynamic))):
            try:
                actual, _ = self._run(
                    function, self.with_sizes(args, sizes), self.with_sizes(kwargs, sizes), autocast
                )
            except Exception:
                return False
            shapes = [
                [getattr(x, "shape", x) for x in leaves(r)] for r in (actual, self.with_sizes(result, sizes))
            ]
            if shapes[0] != shapes[1]:
                return False
        return True

    def with_sizes(self, tree: Any, sizes: Mapping[Any, int]) -> Any:
        """The same fakes and literals, with numbers in place of symbols."""

        def fix(leaf: Any) -> Any:
            if isinstance(leaf, SYMBOLIC):
                return leaf.node.pytype(leaf.node.expr.xreplace(sizes))
            if isinstance(leaf, torch.Tensor):
                return self.empty(
                    [*map(fix, leaf.shape)], [*map(fix, leaf.stride())], leaf.dtype, leaf.device
                )
            return leaf

        return map_leaves(tree, fix)


def _unbacked(tree: Any) -> set[Any]:
    return set(
        free_unbacked_symbols([leaf for leaf in leaves(tree) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))])
    )
