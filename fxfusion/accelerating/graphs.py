"""Builds the graph for a call with ``optimize``'s own machinery, and checks it against eager."""

from __future__ import annotations

import copy
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from fxfusion.accelerating import gate, sizes
from fxfusion.accelerating.adapter.masks import MaskCheck
from fxfusion.accelerating.blanks import Blanks, examples_for
from fxfusion.accelerating.calls import Call
from fxfusion.accelerating.flat_module import FlatModule, Plan
from fxfusion.accelerating.nests import Unfit
from fxfusion.accelerating.report import GraphReport
from fxfusion.accelerating.samples import Samples
from fxfusion.budget.error import Measure, over_budget
from fxfusion.budget.notes import EXACT
from fxfusion.capturing import trials
from fxfusion.capturing.model import Captured, exported
from fxfusion.diagnostics.narrow import Wide, is_narrow, is_within_rounding
from fxfusion.diagnostics.observation import copied
from fxfusion.driver.runner import PassRunner, Subject
from fxfusion.errors import CaptureError, ConfigError, InputError, PassError, first_line, shortened
from fxfusion.ir.aliasing import INPUTS
from fxfusion.pipeline.report import Report, is_users
from fxfusion.pipeline.target import Built
from fxfusion.runtime.sharing import sharing_weights
from fxfusion.runtime.weight_watch import can_watch
from fxfusion.support.comparison import difference, drift_for
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import storage_id
from fxfusion.targets.codegen.runtime.compiler import start_kernels

MANY_WEIGHTS = 1 << 22


def is_large(module: nn.Module) -> bool:
    """Then its kernels are worth starting early, and what its build leaves behind is worth a full collection."""
    return sum(x.numel() for x in (*module.parameters(), *module.buffers())) > MANY_WEIGHTS


class FailsInEager(Unfit):
    """The part itself raises on this call, at least where it stands apart from the model."""


class PureRunner(PassRunner):
    """A graph without effects can be checked on a real call, and be dropped for eager at any time.

    One that writes to its inputs cannot, so it is built only where a user's pass may have a use for it.
    """

    def rewrite(self, captured: Captured, *args: Any, **kwargs: Any) -> Report:
        has_users = any(is_users(info.name) and not skipped for info, skipped in self.schedule(frozen=True))
        if INPUTS in captured.graph.written and not has_users:
            raise Unfit("it writes to an input")
        if not captured.graph.written.isdisjoint(map(storage_id, captured.reached)):
            raise Unfit("it writes to a tensor of its own")
        return super().rewrite(captured, *args, **kwargs)


class BuiltGraph:
    def __init__(
        self,
        module: nn.Module,
        call: Call,
        hints: sizes.Hints,
        runner: PassRunner,
        samples: Samples,
    ) -> None:
        started = time.perf_counter()
        self.numbers = call.numbers
        self._mask_check = MaskCheck()
        self._grad_enabled = torch.is_grad_enabled()
        self._flat = FlatModule(module, Plan(call))
        expected, self._plan = self._reference(call)
        # The copies that are run and traced lack what has been set on a weight.
        marks = {name for x in (*module.parameters(), *module.buffers()) if can_watch(x) for name in vars(x)}
        if read := sorted(marks & call.reads.words):
            raise Unfit(f"it may read {read[0]}, an attribute of a weight")
        if runner.target == "codegen" and runner.passes is None and is_large(module):
            start_kernels(module.parameters(), bool(call.caches))  # while the model is traced
        self._blanks = Blanks.of(call, self._plan, expected)
        self._flat.plan, self.cache_forms = self._plan, self._plan.caches
        inputs = self._inputs(call)
        assert inputs is not None
        self._examples = examples_for(call, inputs)
        self.probation = samples.probation(inputs, runner)
        earlier = [*hints.earlier, *([x.shape for x in each] for each in samples.inputs)]
        runner = samples.runner_for(call, runner)
        built = self._build(call, sizes.choices(call, inputs, hints._replace(earlier=earlier)), runner)
        report = built.report
        is_lossy = any(each not in EXACT for each in report.precisions.values())
        self._of_scores = bool(runner.budget and runner.budget.of_scores)
        self._max_error = runner.budget.max_error if runner.budget and is_lossy else None
        problem = self._difference(expected, actual := self._answer(call))
        if call.respelt and call.respelt.adds_mask and not (problem or self._max_error):
            self._mask_check.note_agreement(call.is_prompt, self._plan.input_reads.ops)
        if problem and not self._is_rounding(call, expected, actual):
            all_ours = not any(is_users(each.pass_name) for each in report.rewrites)
            if (all_ours and not self._max_error) or difference(expected, self._unrewritten_answer(inputs)):
                raise Unfit(f"its graph does not give eager's answer: {problem}")
            if runner.verify is None and not self._max_error:
                self._check_users_passes(runner, built)
            report.notes.append(
                f"On the call that it was built for, {problem}."
                if self._max_error
                else f"Your passes change the answer: {problem}."
            )
        self.report = GraphReport(self._described(call), report, time.perf_counter() - started)
        self.report.example = ", ".join(map(str, [*(list(x.shape) for x in call.tensors), *call.numbers]))

    @property
    def _subject(self) -> Subject:
        """What ``optimize`` was given."""
        return self._flat, (self._examples,), None, self._dynamic_shapes

    @contextmanager
    def _as_called(self) -> Iterator[None]:
        """A model may look at the mode of autograd. Then ``admit`` refuses the others, which get their own graphs."""
        with torch.inference_mode(False), torch.set_grad_enabled(self._grad_enabled):
            yield

    def program(self) -> ExportedProgram:
        """The capture again, for those who run the passes on it more than once."""
        with gate.alone(), self._as_called():
            return exported(self._flat, (self._examples,), {}, self._dynamic_shapes, frozen=True)

    def _build(self, call: Call, choices: list[sizes.Choice], runner: PassRunner) -> Built:
        for choice in choices:
            self._plan.batch_axes = choice.batch
            axes = [
                {axis: Dim.AUTO for i, axis in choice.dynamic if i == n} for n in range(len(self._examples))
            ]
            self._dynamic_shapes = ([each or None for each in axes],) if choice.dynamic else None
            try:
                with sharing_weights(), self._as_called():
                    result = runner.build(self._subject)
                    self.writes_inputs = INPUTS in result.captured.graph.written
                    # By default, the comparison on the real call does that work, which sees only the results.
                    if runner.verify or self.writes_inputs:
                        runner.check(self._subject, result)
                break
            except (PassError, ConfigError):
                raise
            except Exception as error:
                if (cause := _unfit_cause(error)) or choice is choices[-1] or _reads_data(error):
                    raise cause or Unfit(_reason(error)) from error
        built: Any = result.module
        self._interface, self.outputs = built.interface, self._plan.outputs
        if any(
            type(self._interface.checks[i].shape[0]) is int
            for i, _ in sizes.cache_lengths(call, self._examples)
        ):
            raise Unfit("its graph would hold for only one length of the cache")
        built.interface = None  # `admit` does its work
        built.recompile()
        self.run = built.forward
        return result

    def _check_users_passes(self, runner: PassRunner, built: Built) -> None:
        """Raises PassError as ``optimize`` would, unless the change is declared or is rounding."""
        module: Any = built.module
        module.interface = self._interface
        module.recompile()  # `run` stays the function without it
        with self._as_called():
            runner.check(self._subject, built)

    def admit(self, call: Call) -> list[torch.Tensor] | None:
        """The inputs for ``run``, or None if the graph does not hold for them."""
        inputs = self._inputs(call) if call.numbers == self.numbers else None
        return None if inputs is None else self.checked(inputs)

    def checked(self, inputs: list[torch.Tensor]) -> list[torch.Tensor] | None:
        try:
            return self._interface.check(inputs)  # type: ignore[no-any-return]
        except InputError:
            return None

    def _inputs(self, call: Call) -> list[torch.Tensor] | None:
        if call.cache_forms == self.cache_forms:
            return call.inputs
        return self._blanks.after(call.tensors) if self._blanks and call.is_prompt else None

    def stays_in_budget(self, call: Call, inputs: list[torch.Tensor]) -> bool:
        """While it is on probation, each new call is compared with eager."""
        probation = self.probation
        if probation is None or not (self._max_error or probation.is_blank):
            self.probation = None
        elif probation.is_new(inputs):
            if not self._max_error:
                probation.samples.add(inputs)
                return False
            if not probation.passes(
                inputs, self._reference(call)[0], self._answer(call), Measure(of_scores=self._of_scores)
            ):
                return False
            self.probation = None if probation.is_over else probation
        return True

    def takes_ones(self, module: nn.Module, call: Call) -> bool:
        """Whether the mask of ones that the call was given means the same to the module as none."""
        assert call.respelt and self.outputs
        count = self.outputs.tensors
        return self._mask_check.passes(
            module, call.respelt, call.is_prompt, lambda: self._answer(call)[:count]
        )

    def _difference(self, expected: Any, actual: Any) -> str | None:
        return (
            over_budget(expected, actual, self._max_error, self._of_scores)
            if self._max_error
            else difference(expected, actual)
        )

    def _is_rounding(self, call: Call, expected: list[Any], actual: list[Any]) -> bool:
        """In 16 bits two right answers can lie far apart, so both are held against a run in float32."""
        dtypes = (x.dtype for x in (*self._flat.parameters(), *call.tensors))
        if (narrowest := max(filter(is_narrow, dtypes), key=drift_for, default=None)) is None:
            return False
        try:
            with Wide():
                wide = self._reference(call)[0]
        except Unfit:  # a kernel may insist on its dtypes
            return False
        return len(expected) == len(actual) and all(
            not difference(theirs, ours)
            or is_within_rounding(theirs, ours, narrowest, partial(wide.__getitem__, n))
            for n, (theirs, ours) in enumerate(zip(expected, actual))
        )

    def _reference(self, call: Call) -> tuple[list[Any], Plan]:
        """Eager's answer, and the plan that has its form."""
        own, plan = self._flat.plan, Plan(call)
        self._flat.plan, plan.reference, plan.grad_enabled = plan, call, torch.is_grad_enabled()
        note = plan.input_reads.note if call.respelt and call.respelt.adds_mask else None
        try:
            with torch.inference_mode(False):
                return trials.answers(self._flat, [(([x.detach() for x in call.inputs],), {})], note)[0], plan
        except Unfit:
            raise
        except CaptureError as error:
            raise Unfit(_reason(error)) from error
        except Exception as error:
            raise FailsInEager(
                f"it fails apart from the model: {type(error).__name__}: {first_line(error)}"
            ) from error
        finally:
            self._flat.plan, plan.reference = own, None

    def _answer(self, call: Call) -> list[Any]:
        if (inputs := self.admit(call)) is None:
            raise Unfit("its graph does not take the sizes or the mode of the call that it was built from")
        try:
            with torch.no_grad(), own_draws():  # as in the reference
                return list(self.run(*(copied(inputs) if self.writes_inputs else inputs)))
        except Exception as error:
            raise Unfit(f"its graph fails: {first_line(error)}") from error

    def _unrewritten_answer(self, inputs: list[torch.Tensor]) -> list[Any]:
        with self._as_called():
            module = PassRunner(passes=[], target="portable", verify=False).run(*self._subject).module
            with own_draws():
                return list(module(copied(inputs)))

    def _described(self, call: Call) -> str:
        shapes = [
            f"{str(check.dtype).removeprefix('torch.')}"
            f"[{', '.join(str(size) if type(size) is int else '*' for size in check.shape)}]"
            for check in self._interface.checks[: len(call.tensors)]
        ]
        cache = ["a cache" if self._blanks or call.past_lengths else "an empty cache"] if call.caches else []
        return ", ".join([*shapes, *cache])


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def _unfit_cause(error: Exception) -> Unfit | None:
    return next((copy.copy(cause) for cause in _causes(error) if isinstance(cause, Unfit)), None)


def _reads_data(error: Exception) -> bool:
    """No choice of sizes helps with that."""
    return any(
        "data-dependent" in str(cause) or "DataDependent" in type(cause).__name__ for cause in _causes(error)
    )


def _reason(error: Exception) -> str:
    """Without capture's advice, which is for those who call optimize."""
    cause = _causes(error)[-1]
    places = [
        f" at {frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(cause.__traceback__)
        if "/torch/" not in frame.filename and "/fxfusion/" not in frame.filename
    ]
    where = places[-1] if places else ""
    if _reads_data(error):
        return f"it depends on a tensor's contents{where}"
    return f"it cannot be captured{where}: {shortened(first_line(cause), 200)}"
