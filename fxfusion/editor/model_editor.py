"""`ModelEditor`. Every edit makes all of its checks before its first change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from fxfusion.editor import checks
from fxfusion.editor.capture import capture
from fxfusion.editor.copying import call_hooks, copy_module, restored_on_error
from fxfusion.editor.edited_module import HookedModule, assemble, reserved_names
from fxfusion.editor.emitting import emit
from fxfusion.editor.finding import Finder, Selector
from fxfusion.editor.layers import LayerTree
from fxfusion.editor.nodes import Step, map_leaves, producer, steps_in
from fxfusion.editor.program import EditorNode, Program
from fxfusion.editor.shapes import Misfit, infer_shapes
from fxfusion.errors import CaptureError, EditError, InputError, first_line

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class ModelEditor:
    """Inserts, replaces and erases the layers of a private copy of `model`.

    An edit that cannot be made raises `EditError` and changes nothing. With `example_inputs` (a tensor or
    a tuple of positional arguments), `build()` also checks that the shapes still fit.
    """

    def __init__(self, model: nn.Module, example_inputs: torch.Tensor | Sequence[Any] | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise CaptureError(f"ModelEditor takes an nn.Module, not a {type(model).__name__}")
        if isinstance(example_inputs, torch.Tensor):
            example_inputs = (example_inputs,)
        if not isinstance(example_inputs, tuple | list | None):
            raise InputError(f"example_inputs is a tensor or a tuple, not a {type(example_inputs).__name__}")
        self._examples = None if example_inputs is None else tuple(example_inputs)
        reserved = reserved_names() | ({"_body"} if call_hooks(model) else set())
        for name in reserved.intersection([*model._modules, *model._parameters, *model._buffers]):
            raise CaptureError(f"the model's attribute {name!r} clashes with GraphModule.{name}; rename it")
        try:
            model = copy_module(model)
        except Exception as error:
            raise CaptureError(f"{type(model).__name__} cannot be copied: {first_line(error)}") from error
        steps, constants = capture(model, self._examples or ())
        self._program = Program(steps)
        self._layers = LayerTree(model, steps, constants)
        self._finder = Finder(self._program, model)
        if self._examples is not None:
            self._check_examples(self._examples)

    @property
    def nodes(self) -> list[EditorNode]:
        """The inputs, layers, functional ops, weights read and the output, in execution order."""
        return [self._program.view(step) for step in self._program.steps if step.kind != "subnet"]

    @property
    def code(self) -> str:
        """The source of the `forward` that `build()` would give now."""
        return emit(self._program.steps)[0].python_code("self").src

    def find(self, name_or_type: Selector) -> list[EditorNode]:
        """The calls of a dotted name, a module class or a function. A sub-network is one node per call."""
        return [self._program.view(step) for step in self._finder.find(name_or_type)]

    def insert_before(
        self, node: EditorNode, module: nn.Module, index: int | str | None = None
    ) -> EditorNode:
        """Passes the input of `node` through `module`. `index` picks an argument if there are several."""
        step = self._step_of(node)
        if step.kind == "input":
            raise EditError(f"nothing comes before the input {step}; use insert_after")
        if index is None:
            source = checks.only_input(step, "insert before", "Say which argument with index=.")
        else:
            source = self._argument(step, index)
        checks.check_module(module, (source,), {})
        span = self._program.span(step)
        added = self._new_layer(module, source, beside=step)
        if index is None:
            self._program.redirect(source, added, within=span)
        else:
            self._assign(step, index, added)
        self._program.insert_before(span[0], added)
        return self._program.view(added)

    def insert_after(self, node: EditorNode, module: nn.Module) -> EditorNode:
        """Passes the result of `node` through `module`, for all of its users."""
        step = self._step_of(node)
        if step.kind == "output":
            raise EditError("nothing comes after the output; use insert_before")
        checks.check_single_result(step)
        checks.check_module(module, (step,), {})
        if not self._program.readers(step):
            raise EditError(f"nothing uses the result of {step}, so a layer after it would have no effect")
        added = self._new_layer(module, step, beside=step)
        self._program.redirect(step, added)
        self._program.insert_after(self._program.inputs[-1] if step.kind == "input" else step, added)
        return self._program.view(added)

    def replace(self, node: EditorNode, module: nn.Module) -> EditorNode:
        """Calls `module` instead, in this one call. In place of a functional op it gets the op's inputs."""
        step = self._step_of(node)
        checks.check_chain(self._program, [step])
        checks.check_module(module, *_call_for(step))
        return self._replace([step], module)

    def replace_chain(self, chain: Sequence[Selector], build: Callable[..., nn.Module]) -> list[EditorNode]:
        """Replaces every run of nodes that matches `chain` with `build(*modules)`: all runs, or none."""
        if not isinstance(chain, list | tuple) or not chain:
            raise EditError("a chain is a non-empty list, such as [nn.Conv2d, nn.ReLU]")
        if isinstance(build, nn.Module):
            raise EditError("build must be a function that returns a module, not a module")
        matches = self._finder.chains(chain)
        for match in matches:
            checks.check_chain(self._program, match)
        originals = [step.module for match in matches for step in match if step.module is not None]
        with restored_on_error(originals):
            modules = [_built_for(match, build) for match in matches]
        return [self._replace(match, module) for match, module in zip(matches, modules)]

    def erase(self, node: EditorNode) -> None:
        """Removes `node`. Its users get its one input instead."""
        step = self._step_of(node)
        checks.check_is_operation(step, "erase")
        checks.check_self_contained(self._program, step)
        if self._program.readers(step):
            advice = "Its users need a value: point them elsewhere with set_arg, or replace it."
            self._program.redirect(step, checks.only_input(step, "erase", advice))
        self._remove(self._program.span(step))

    def set_arg(self, node: EditorNode, index: int | str, node_or_literal: Any) -> None:
        """Changes one argument, given by position or by keyword, to an earlier node or a literal."""
        step = self._step_of(node)
        if step.kind == "input":
            raise EditError(f"the input {step} has no arguments")
        self._argument(step, index)
        value = map_leaves(node_or_literal, self._step_or_literal)
        checks.check_available(self._program, step, value)
        if step.kind == "method" and index in (0, -len(step.args)) and not isinstance(value, Step):
            raise EditError(f"{step} is a method, so its first argument must be a node")
        self._assign(step, index, value)

    def build(self) -> nn.Module:
        """A new module that shares nothing with the model, the editor or an earlier result."""
        graph, origins = emit(self._program.steps)
        module = assemble(self._layers.snapshot(), graph)
        if self._examples is not None:
            try:
                infer_shapes(module, self._examples, origins)
            except Misfit as misfit:
                raise EditError(f"after these edits, {misfit}") from misfit.__cause__
        return HookedModule(module) if call_hooks(module) else module

    def _check_examples(self, examples: tuple[Any, ...]) -> None:
        """So that a later misfit is known to come from an edit."""
        inputs = self._program.inputs
        if not sum(not step.args for step in inputs) <= len(examples) <= len(inputs):
            raise InputError(f"forward takes {inputs}, but example_inputs has {len(examples)} values")
        graph, origins = emit(self._program.steps)
        try:
            infer_shapes(assemble(self._layers.snapshot(), graph), examples, origins)
        except Misfit as misfit:
            raise InputError(f"example_inputs do not fit the model: {misfit}") from misfit.__cause__

    def _step_of(self, node: Any) -> Step:
        if not isinstance(node, EditorNode):
            advice = " find() returns a list: take one of its items." if isinstance(node, list | str) else ""
            raise EditError(f"expected a node of this editor, got a {type(node).__name__}.{advice}")
        if node._program is not self._program:
            raise EditError(f"{node._step} belongs to another editor")
        if node._step not in self._program:
            raise EditError(f"{node._step} was erased or replaced")
        return node._step

    def _step_or_literal(self, value: Any) -> Any:
        if isinstance(value, EditorNode):
            return self._step_of(value)
        checks.check_literal(value)
        return value

    def _argument(self, step: Step, index: int | str) -> Any:
        if isinstance(index, str) and index in step.kwargs:
            value = step.kwargs[index]
        elif isinstance(index, int) and -len(step.args) <= index < len(step.args):
            value = step.args[index]
        else:
            known = [*range(len(step.args)), *step.kwargs]
            raise EditError(f"{step} has no argument {index!r}; it has {known}")
        # Tracing leaves no record of which argument a literal or a repeated value came in by.
        arguments = (*step.args, *step.kwargs.values())
        if step.kind == "subnet" and sum(value in steps_in(argument) for argument in arguments) != 1:
            raise EditError(
                f"argument {index!r} of {step} is a literal or a repeat; edit the nodes inside it"
            )
        return value

    def _assign(self, step: Step, index: int | str, value: Any) -> None:
        if step.kind == "subnet":
            self._program.redirect(self._argument(step, index), value, within=self._program.span(step))
        else:
            self._program.assign(step, index, value)

    def _new_layer(self, module: nn.Module, source: Step, beside: Step) -> Step:
        added = _unnamed_layer(module, ((source,), {}), beside)
        self._register(added, beside.scope, None, self._layers.is_training(beside.scope))
        return added

    def _register(self, step: Step, scope: str, name: str | None, training: bool) -> None:
        assert step.module is not None
        name = name or type(step.module).__name__.lower()
        step.name = step.target = self._layers.add(step.module, scope, name, training)
        self._layers.retain([step])
        self._finder.remember([step])

    def _replace(self, chain: list[Step], module: nn.Module) -> EditorNode:
        program, first = self._program, chain[0]
        scope, _, name = first.name.rpartition(".") if first.module is not None else (first.scope, "", "")
        training = self._layers.is_training(first.scope if first.module is None else first.name)
        # The new layer runs where the chain began, so that no later write to its input can reach it.
        added = _unnamed_layer(module, _call_for(first), beside=first)
        doomed = [member for link in chain for member in program.span(link)]
        program.insert_before(first, added)
        program.redirect(first, added)
        for link in chain[1:]:  # bypassed one by one, so that the sub-networks they lie in stay connected
            program.redirect(link, next(read for read in link.operands() if producer(read) is added))
        self._remove(doomed)
        # Registered last, so that it can take over the name of the layer that has just gone.
        self._register(added, scope, name, training)
        return program.view(added)

    def _remove(self, doomed: list[Step]) -> None:
        self._layers.release(self._program.remove(doomed))


def _unnamed_layer(module: nn.Module, call: _Call, beside: Step) -> Step:
    return Step("layer", "", "", *call, module, beside.inside, only_when_training=beside.only_when_training)


def _call_for(step: Step) -> _Call:
    """A module stands in for a functional op's settings and weights, and so gets only its inputs."""
    if step.module is not None:
        return step.args, dict(step.kwargs)
    inputs = step.data_inputs() or step.operands()
    arguments = (*step.args, *step.kwargs.values())
    return tuple(value for value in arguments if not set(inputs).isdisjoint(steps_in(value))), {}


def _built_for(match: list[Step], build: Callable[..., nn.Module]) -> nn.Module:
    try:
        module = build(*(step.module for step in match))
    except Exception as error:
        raise EditError(f"build raised {type(error).__name__} for {match}: {first_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise EditError(f"build returned a {type(module).__name__} for {match}, not an nn.Module")
    checks.check_module(module, *_call_for(match[0]))
    return module
