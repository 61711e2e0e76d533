"""Finds out what a trace rests on besides its inputs, by replaying the model in other circumstances."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from fxfusion.capturing.failures import USE_THE_BACKEND
from fxfusion.capturing.lost_state import SecondCall, state_refusal
from fxfusion.capturing.object_writes import ObjectWrites
from fxfusion.capturing.python_draws import PythonDraws
from fxfusion.capturing.python_state import Namesakes, Question, class_words
from fxfusion.capturing.replays import Diverged, Replay
from fxfusion.capturing.seeding import Seeding
from fxfusion.capturing.size_reads import SizeReads, SmallSizes, shape_of
from fxfusion.capturing.stand_ins import StandIns
from fxfusion.capturing.terms import EVERY_AUTOGRAD, Autograd, Terms
from fxfusion.capturing.transcript import Transcript
from fxfusion.errors import CaptureError
from fxfusion.ir import effects, ops
from fxfusion.support.module_copies import Copy
from fxfusion.support.object_parts import Variable
from fxfusion.support.patching import Patches
from fxfusion.support.reach import names_in
from fxfusion.support.signatures import signature_of
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    HigherOrderOperator,
    function_modes,
    modes_inserted,
    pytree,
)

_ASKING_AUTOGRAD = frozenset({"is_grad_enabled", "is_inference_mode_enabled"})
_ASKING_EXPORT = frozenset({"is_compiling", "is_exporting"})
_AS_IN_EAGER = Patches({(torch.compiler, f"_{name}_flag"): False for name in _ASKING_EXPORT})


@dataclass
class Findings:
    terms: Terms = field(default_factory=Terms)
    sizes: SmallSizes = field(default_factory=SmallSizes)
    reads_layout: bool = False
    words: set[str] = field(default_factory=set)  # the names that the traced code uses
    # Or else not to be watched: the model's objects by id, with a key or None.
    written: set[tuple[int, Any]] = field(default_factory=set)
    # What it changes, if a second call goes another way.
    doubtful_state: list[str] = field(default_factory=list)
    drops_hooks: bool = False  # on the gradients of tensors
    questions: list[Question] = field(default_factory=list)


@contextmanager
def in_mode(autograd: Autograd | None) -> Iterator[None]:
    mode = autograd.mode if autograd else "grad"
    with torch.inference_mode(mode == "inference"), torch.set_grad_enabled(mode == "grad"):
        yield


class Rehearsal:
    """Goes around the call that export makes of ``copy``, hooks included. A pure model neither trains nor stores.

    ``modes`` lie beneath export's own, and only for that call: export itself reads tensors' attributes far more often.
    """

    def __init__(
        self,
        copy: Copy[nn.Module],
        stand_ins: StandIns,
        modes: Sequence[TorchFunctionMode],
        autograd: Autograd | None,
        frozen: bool,
        is_pure: bool,
    ) -> None:
        self.findings: Findings | None = None
        self.refusal: CaptureError | None = None
        self.asks_aliasing = False  # known even if the call fails
        self._copy, self._stand_ins, self._autograd = copy, stand_ins, autograd
        self._frozen, self._is_pure = frozen, is_pure
        self._modes, self._depth = modes, len(function_modes())
        self._model = copy.module
        self._name, self._call = type(copy.module).__name__, copy.module._call_impl
        vars(copy.module)["_call_impl"] = self._traced

    def _traced(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        del vars(model)["_call_impl"]
        signature = signature_of(model.forward)
        given = signature.bind(*args, **kwargs).arguments
        spreads = any(
            p.kind is p.VAR_KEYWORD and len(given.get(p.name, ())) > 1 for p in signature.parameters.values()
        )
        self._keywords = kwargs if spreads else {}
        self._args, self._kwargs = args, kwargs
        self._writes = writes = ObjectWrites(self._copy, [given.get(name) for name in signature.parameters])
        inputs = pytree.tree_leaves((args, kwargs))
        weights = self._stand_ins.weights()
        self._transcript = transcript = Transcript(
            [*filter(torch.is_tensor, inputs)], weights, self._autograd
        )
        transcript.code = None if self._frozen else set()
        self._sizes, self._draws = SizeReads(inputs, transcript), PythonDraws(self._copy)
        self._seeding, namesakes = Seeding(), Namesakes(None if self._frozen else self._copy)
        try:
            with (
                modes_inserted(self._modes, self._depth),
                transcript,
                self._sizes.recording(),
                self._draws.watching(),
                self._seeding.ignored(),
                namesakes.listening,
            ):
                result = self._call(*args, **kwargs)
            if writes.changed_arrays():
                raise state_refusal(self._name, ["a NumPy array"])
            if transcript.reads_grad:
                raise CaptureError(
                    f"{self._name} reads a tensor's .grad in its forward, which a graph cannot do. Pass the "
                    f"gradient in as an input, or use {USE_THE_BACKEND}."
                )
            if transcript.hooks_gradients and not self._frozen:
                raise CaptureError(
                    f"torch.export drops the register_hook or retain_grad that {self._name} calls on a tensor. To "
                    f"train, use {USE_THE_BACKEND}. For inference, pass freeze=True."
                )
            stores = [] if self._is_pure else writes.stores(self._is_stored, shares=not self._frozen)
            outputs = (writes.marked(result), [content for _, content in stores]) if stores else result
            self._outcome = self._outcome_of(result)
            # The replays start from the state before the call, and so change what it has returned.
            outputs = pytree.tree_map(lambda x: x, outputs)
            with namesakes.listening:
                self.findings = self._findings()
            self.findings.written |= namesakes.unread()
            self.findings.terms.stores = [store for store, _ in stores]
        except CaptureError as refusal:
            self.refusal = refusal
            raise
        finally:
            self.asks_aliasing = transcript.asks_aliasing
            writes.undo()
        return outputs

    def _is_stored(self, tensor: torch.Tensor) -> bool:
        """Anything else is a cache: the model would compute the same again."""
        transcript = self._transcript
        return transcript.is_from_inputs(tensor) or (
            not self._frozen and transcript.is_from_trained_weights(tensor)
        )

    def _outcome_of(self, result: Any) -> Any:
        stores = [] if self._is_pure else self._writes.stores(self._transcript.is_from_inputs, shares=True)
        flat, spec = pytree.tree_flatten((self._writes.marked(result), [content for _, content in stores]))
        return flat, spec, [(store.place, store.removed) for store, _ in stores], self._writes.buffers()

    def _findings(self) -> Findings:
        transcript, found = self._transcript, Findings()
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        self._nodes = [node for node in graph.nodes if node.op == "call_function"]
        targets = {node.target for node in self._nodes}
        found.words = self._copy.reach.words.union(*(names_in(code)[1] for code in transcript.code or ()))
        changes = [pair for pair in self._writes.changes() if not self._writes.is_given(pair[0])]
        found.written = {
            (id(item.scope if type(item) is Variable else self._writes.original(item)), key)
            for item, new in changes
            for key in ([None] if isinstance(item, (dict, list)) or isinstance(new, list) else new)
        }
        # Dynamo traces the branches of a torch.cond, and cannot be replayed.
        self._can_replay = not any(isinstance(target, HigherOrderOperator) for target in targets)
        again = partial(self._divergence, self._autograd)
        if self._draws.are_used(again) or (
            not self._can_replay and self._draws.have_changed and "random" in found.words
        ):
            raise self._draws_refusal()
        if self._seeding.decides_draws(self._nodes, transcript.calls, again):
            raise CaptureError(
                f"{self._name} seeds torch's random numbers in its forward, which a graph cannot do. Keep what it "
                "draws in a buffer, seed before the call, or use fxfusion.accelerate."
            )
        if changes and not self._is_pure:
            found.doubtful_state = SecondCall(self._name, self._writes, transcript, changes).doubts(again)
        verdicts = self._autograd_verdicts()
        if not any(verdicts.values()) and (divergence := again()):
            if divergence.in_a_number:
                raise self._draws_refusal()
            self._can_replay = False
        if not self._can_replay:
            # All that is left to go by are the names in the model's code.
            found.words |= class_words(self._model.modules())
            asks = transcript.asks_autograd or not _ASKING_AUTOGRAD.isdisjoint(self._copy.reach.words)
            verdicts = {each: not asks or each == self._autograd for each in EVERY_AUTOGRAD}
        found.terms.refused = tuple(each for each, holds in verdicts.items() if not holds)
        if not self._is_pure:
            found.terms.train_modes = tuple(mode for mode in (False, True) if self._holds_after_train(mode))
        if len(found.terms.train_modes) == 2:
            found.words.discard("training")
        if not self._is_pure and (
            dicts := [each for each in (*self._writes.given_dicts(), self._keywords) if len(each) > 1]
        ):
            found.terms.reads_key_order = bool(
                self._divergence(self._autograd, lambda: [*map(_rotate, dicts)])
            )
        if not self._is_pure and (merged := self._merged_inputs()):
            found.terms.tells_inputs_apart = bool(self._divergence(self._autograd, merged=merged))
        found.reads_layout = transcript.reads_strides or (
            transcript.asks_contiguity
            and any(self._divergence(self._autograd, contiguous=answer) for answer in (False, True))
        )
        found.sizes = self._sizes.small_sizes(
            self._size_check(found.words),
            clamps=not targets.isdisjoint((torch.sym_max, torch.sym_min)),
            reads_layout=found.reads_layout,
        )
        found.drops_hooks, found.questions = transcript.hooks_gradients, transcript.questions()
        return found

    def _size_check(self, words: set[str]) -> Callable[[Mapping[Any, int]], bool]:
        """A model may keep a test of its sizes from export. Where it can be replayed as in eager, it is."""

        def replay(as_in_eager: bool, **settings: Any) -> Diverged | None:
            with _AS_IN_EAGER if as_in_eager else nullcontext():
                return self._divergence(self._autograd, **settings)

        asks = self._sizes.are_dynamic and _ASKING_EXPORT & (words | class_words(self._model.modules()))
        as_in_eager = bool(asks) and self._sizes.learn(lambda answering: replay(True, answering=answering))
        return lambda sizes: not replay(as_in_eager, sizes=sizes)

    def _merged_inputs(self) -> dict[int, torch.Tensor]:
        """For each argument that could be the very same tensor as an earlier one, that one. Export keeps them apart."""
        first: dict[Any, torch.Tensor] = {}
        tensors = filter(torch.is_tensor, (*self._args, *self._kwargs.values()))
        with DisableTorchFunction():
            pairs = [(x, first.setdefault((shape_of(x), x.dtype, x.device), x)) for x in tensors]
        return {id(x): earlier for x, earlier in pairs if earlier is not x}

    def _draws_refusal(self) -> CaptureError:
        return CaptureError(
            f"{self._name} uses numbers from outside torch that change with each call, such as draws from Python's or "
            f"NumPy's random, and a graph would repeat one of them. Draw with torch, pass them in as a tensor, or use "
            f"{USE_THE_BACKEND}."
        )

    def _autograd_verdicts(self) -> dict[Autograd, bool]:
        verdicts: dict[Autograd, bool] = {}
        for each in reversed(EVERY_AUTOGRAD):
            twin = each._replace(inputs_require_grad=True)
            if each.mode == "grad" != self._traced_mode:
                verdicts[each] = False  # the graph does not show where the model stops gradients
            elif self._transcript.asks_autograd or (twin not in verdicts and each.mode != self._traced_mode):
                verdicts[each] = not self._divergence(each)
            elif twin in verdicts:
                verdicts[each] = verdicts[twin]
            else:  # it is the trace's own, and holds if the model can be replayed at all
                verdicts[each] = any(verdicts.values()) or not self._divergence(each)
        return dict(reversed(verdicts.items()))

    @property
    def _traced_mode(self) -> str:
        return self._autograd.mode if self._autograd else "grad"

    def _holds_after_train(self, mode: bool) -> bool:
        if all(part.training == mode for part in self._model.modules()):
            return True
        if not self._can_replay:
            return "training" not in self._copy.reach.words | class_words(self._model.modules())
        replay = partial(self._divergence, self._autograd, before=partial(self._train, mode))
        with self._draws.watching():
            divergence = replay()
        return not (self._draws.are_used(replay) or divergence)

    def _train(self, mode: bool) -> None:
        try:
            self._model.train(mode)
        except NotImplementedError:
            # The module of an ExportedProgram shows its mode only in its calls' flags.
            calls = map(ops.arguments, filter(effects.is_aten, self._nodes))
            if any(given.get("train", given.get("training")) is (not mode) for given in calls):
                raise
            for part in self._model.modules():
                part.training = mode

    def _divergence(
        self,
        autograd: Autograd | None,
        before: Callable[[], Any] = lambda: None,
        sizes: Mapping[Any, int] | None = None,
        answering: AbstractContextManager[None] | None = None,
        **answers: Any,
    ) -> Diverged | None:
        """Calls the model again, from the state that it had. None if it does what it did in the trace."""
        if not self._can_replay:
            return Diverged()
        self._writes.undo()
        keywords = dict(self._keywords)
        is_traced_mode = autograd is None or autograd.mode == self._traced_mode
        replay = Replay(
            self._transcript, autograd, is_traced_mode, sizes=sizes, drops_hooks=self._frozen, **answers
        )
        mode: AbstractContextManager[Any] = nullcontext() if is_traced_mode else in_mode(autograd)
        try:
            with (
                replay.alone(),
                answering or self._sizes.replaying(sizes or {}),
                self._draws.withheld(),
                self._seeding.ignored(),
                mode,
            ):
                before()
                merged = answers.get("merged", {})
                result = self._call(
                    *(merged.get(id(x), x) for x in self._args),
                    **{k: merged.get(id(x), x) for k, x in self._kwargs.items()},
                )
                with DisableTorchFunction():
                    replay.finish(self._outcome, self._outcome_of(result))
        except Diverged as divergence:
            return divergence
        except Exception:
            return Diverged()
        finally:
            self._keywords.clear()
            self._keywords.update(keywords)
        return None


def _rotate(table: dict[Any, Any]) -> None:
    first = next(iter(table))
    table[first] = table.pop(first)
