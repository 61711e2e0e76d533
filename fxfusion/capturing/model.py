"""Captures an nn.Module, an ExportedProgram or a GraphModule."""

from __future__ import annotations

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from fxfusion.capturing import exporting, guards, inputs, recomposing, size_one
from fxfusion.capturing.built import BuiltModule
from fxfusion.capturing.effect_analysis import seal
from fxfusion.capturing.gradients import OwnGradients
from fxfusion.capturing.input_checks import input_checks
from fxfusion.capturing.inputs import UNKNOWN, Leaf
from fxfusion.capturing.interface import Argument, Interface
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.methods import as_module
from fxfusion.capturing.python_state import PythonState, class_words
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.rehearsal import Findings
from fxfusion.capturing.terms import Terms
from fxfusion.errors import CaptureError, FxFusionError, InputError, first_line
from fxfusion.ir import effects, ops
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.graph import Graph
from fxfusion.ir.value import Value
from fxfusion.shapes.inference import ShapeInference
from fxfusion.support.interrupts import interrupts_deferred
from fxfusion.support.module_copies import TRACING_LOCK, has_hooks, named_tensors
from fxfusion.support.signatures import signature_of
from fxfusion.support.torch_internals import PyTreeCodeGen, any_autocast_enabled, pytree

T = TypeVar("T")


@dataclass
class Captured:
    graph: Graph
    arguments: list[Argument]
    leaves: list[Leaf]
    output_spec: pytree.TreeSpec
    state: dict[str, torch.Tensor]  # the model's tensors by name
    saved_names: set[str]  # those that its state_dict holds
    training: bool
    results: dict[fx.Node, Any] = field(default_factory=dict)  # what each node of a GraphModule became
    has_gradients: bool = True  # False if backward code of the model's own was dropped
    terms: Terms = field(default_factory=Terms)
    python_state: Callable[[], PythonState | None] | None = (
        None  # notes what the graph has built in of a live model
    )
    reached: list[torch.Tensor] = field(init=False)  # its state, and the tensors that it finds elsewhere

    def __post_init__(self) -> None:
        read = [
            node.meta["attribute"] for part in self.graph.with_bodies() for node in part.calls("get_attr")
        ]
        self.reached = [*self.state.values(), *filter(torch.is_tensor, read)]
        self.graph.examples = dict(zip(self.graph.placeholders, self.examples))
        held = (*self.examples, *self.state.values())
        self.set_trains(self.training or any(torch.is_tensor(item) and item.requires_grad for item in held))

    def set_trains(self, trains: bool) -> None:
        for part in self.graph.with_bodies():
            part.trains = trains and not self.graph.frozen

    @property
    def examples(self) -> list[Any]:
        """The example for each of the graph's placeholders."""
        return [leaf.example for leaf in self.leaves if leaf.is_input]


class Capturable(ABC):
    """A model that knows its own inputs and how to capture itself, such as a graph from torch.compile."""

    @abstractmethod
    def capture(self) -> Captured: ...


@interrupts_deferred()
def capture_model(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    freeze: bool | None = None,
    interpreter: type[Interpreter] = Interpreter,
) -> Captured:
    if isinstance(model, Capturable):
        return model.capture()
    model = as_module(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError("The model is TorchScript. Pass the nn.Module that it was made from.")
    if not isinstance(model, (nn.Module, ExportedProgram)):
        raise CaptureError(
            "The model must be an nn.Module or a method of one, an ExportedProgram or a GraphModule, "
            f"not {type(model).__name__}"
        )
    if any_autocast_enabled():
        raise CaptureError(
            "Autocast is on around this call. Enter torch.autocast inside the model's forward instead."
        )
    given = example_inputs is not None or example_kwargs is not None
    args, kwargs = inputs.as_arguments(example_inputs), dict(example_kwargs or {})
    if hasattr(dynamic_shapes, "dynamic_shapes") and isinstance(model, nn.Module):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError(
                "An ExportedProgram keeps the dynamic shapes that it was exported with; leave dynamic_shapes out"
            )
        if not given and model.example_inputs is None:
            raise InputError("This ExportedProgram holds no example inputs, so they must be given")
        args, kwargs = (args, kwargs) if given else model.example_inputs
        return _from_program(model, None, args, kwargs, None, freeze is not False)
    frozen = not model.training or _is_converted(model) if freeze is None else freeze
    if isinstance(model, fx.GraphModule) and not has_hooks(model):
        return _from_graph_module(
            model, (args, kwargs) if given else None, dynamic_shapes, frozen, interpreter
        )
    if not given:
        raise InputError(
            f"{type(model).__name__} needs example inputs; only a GraphModule without hooks can come without"
        )
    return _on_wide_examples(
        model,
        args,
        kwargs,
        dynamic_shapes,
        partial(_from_module, model, args, kwargs, dynamic_shapes, frozen),
    )


def _from_module(
    model: nn.Module, args: Any, kwargs: Any, dims: Any, frozen: bool, traced_args: Any, traced_kwargs: Any
) -> Captured:
    gradients = OwnGradients(model, frozen)
    program, findings = exporting.trace_module(model, traced_args, traced_kwargs, dims, frozen, gradients)
    gradients.check()
    captured = _from_program(program, model, args, kwargs, dims, frozen, findings)
    captured.has_gradients, captured.terms = not (gradients.dropped or findings.drops_hooks), findings.terms
    findings.terms.check(pytree.tree_leaves((args, kwargs)))
    captured.python_state = partial(PythonState, model, findings.words, findings.written, findings.questions)
    return captured


def _is_converted(model: nn.Module) -> bool:
    """A graph with quantised weights cannot train, although PT2E leaves it in training mode and forbids eval()."""
    return isinstance(model, fx.GraphModule) and any(map(ops.dequantizes_weight, model.graph.nodes))


def exported(model: nn.Module, args: Any, kwargs: Any, dims: Any, frozen: bool) -> ExportedProgram:
    return _on_wide_examples(
        model, args, kwargs, dims, partial(exporting.export_module, model, dynamic_shapes=dims, frozen=frozen)
    )


def _on_wide_examples(
    model: nn.Module, args: Any, kwargs: Any, dims: Any, trace: Callable[[Any, Any], T]
) -> T:
    """Export fixes an axis of size 1, so a dynamic one is widened first. If that graph does not take the example, the
    axis is fixed after all, where its Dim allows that.
    """
    _, found = _flatten(signature_of(model.forward), args, kwargs, dims)
    wider = {id(leaf.example): wide for leaf in found if (wide := size_one.widened(leaf)) is not leaf.example}
    if not wider:
        return trace(args, kwargs)
    try:
        return trace(*pytree.tree_map(lambda x: wider.get(id(x), x), (args, kwargs)))
    except InputError:
        return trace(args, kwargs)
    except size_one.NotForOne:
        if not all(map(size_one.may_be_fixed, found)):
            raise
        return trace(args, kwargs)


def _flatten(
    signature: inspect.Signature, args: Any, kwargs: Any, dims: Any
) -> tuple[list[Argument], list[Leaf]]:
    given = inputs.bind_examples(signature, args, kwargs).arguments
    try:
        return inputs.flatten_examples(signature, given, dims)
    except (InputError, LookupError):
        # It is for export to judge dynamic_shapes, which may also name the items of **kwargs.
        return inputs.flatten_examples(signature, given)


def _recorder(inference: ShapeInference | None, frozen: bool, state: dict[str, torch.Tensor]) -> Recorder:
    recorder = Recorder(Graph(inference, frozen), "model")
    recorder.state = {id(tensor): (name, frozen) for name, tensor in reversed(state.items())}
    return recorder


def _check_examples(graph: Graph, arguments: list[Argument], found: list[Leaf]) -> None:
    if not any(isinstance(leaf.example, TensorDesc) for leaf in found):
        Interface(arguments, *input_checks(graph, found)).check([leaf.example for leaf in found])


def _from_program(
    program: ExportedProgram,
    model: nn.Module | None,
    args: Any,
    kwargs: Any,
    dims: Any,
    frozen: bool,
    findings: Findings | None = None,
) -> Captured:
    signature = exporting.program_signature(program) if model is None else signature_of(model.forward)
    bound = inputs.bind_examples(signature, args, kwargs)
    arguments, found = _flatten(signature, args, kwargs, dims)

    def as_exported(flat: list[Any]) -> list[Any]:
        named = inputs.nest(arguments, flat)
        keywords = program.call_spec.in_spec.child(1).context
        spread: dict[str, Any] = next(
            (named[a.name] for a in arguments if a.kind == "VAR_KEYWORD" and a.name in named), {}
        )
        bound.arguments = {name: item for name, item in named.items() if name not in keywords}  # type: ignore[assignment]
        return exporting.order_as_exported(
            program, bound.args, {name: (named | spread)[name] for name in keywords}
        )

    state = exporting.program_state(program) if model is None else dict(named_tensors(model))
    recorder = _recorder(inference := ShapeInference(), frozen, state)
    in_program_order = [found[index] for index in as_exported(list(range(len(found))))]
    lowest = size_one.lowest_sizes(program, findings.sizes if findings else None)
    sizes = exporting.infer_leaves(inference, program, in_program_order, lowest)
    for leaf in found:
        leaf.layout_is_read = findings is not None and findings.reads_layout
    seen = inputs.add_placeholders(recorder, found)
    _check_examples(recorder.graph, arguments, found)
    if inference.is_dynamic:
        flat = [leaf.example if leaf.val is None else leaf.val for leaf in in_program_order]
        guards.assume_guards(program, list(exporting.program_signature(program).parameters), flat)
    if code := getattr(inspect.unwrap(model.forward), "__code__", None) if model is not None else None:
        recorder.source = {"forward_source": f"{code.co_filename}:{code.co_firstlineno}"}
    with recorder.active():
        outputs, results = exporting.replay(recorder, program, model, as_exported(seen))
        recorder.finish(outputs)
    if findings and sizes:
        size_one.assume_reads(findings.sizes, sizes, results, inference.symbols)
    seal(recorder.graph)
    if sizes:
        _check_examples(recorder.graph, arguments, found)  # against the guards that have come since
    modes = _modes_of_calls(recorder.graph) if model is None else ()
    training = modes == (True,) if model is None else model.training
    return Captured(
        recorder.graph,
        arguments,
        found,
        program.call_spec.out_spec,
        state,
        set(program.state_dict),
        training,
        terms=Terms(modes),
    )


def _modes_of_calls(graph: Graph) -> tuple[bool, ...]:
    """A program shows its mode only in the flags of its calls."""
    calls = (node for part in graph.with_bodies() for node in part.calls(None) if effects.is_aten(node))
    flags = {given.get("train", given.get("training")) for given in map(ops.arguments, calls)}
    return tuple(mode for mode in (False, True) if (not mode) not in flags)


def _from_graph_module(
    model: fx.GraphModule, examples: Any, dims: Any, frozen: bool, interpreter: type[Interpreter]
) -> Captured:
    if examples is None and dims is not None:
        raise InputError("dynamic_shapes needs example inputs")
    _ = model.code  # Dynamo's modules write their forward on first use
    signature = signature_of(model.forward)
    if examples is None:
        given = _unknown_inputs(model, signature)
    else:
        bound = inputs.bind_examples(signature, *examples)
        bound.apply_defaults()
        given = bound.arguments
    arguments, found = inputs.flatten_examples(signature, given, dims)
    inference = None if examples is None else inputs.inference_for(found)
    state = dict(named_tensors(model))
    recorder = _recorder(inference, frozen, state)
    dispatched = recomposing.is_dispatched(model) and not isinstance(model, BuiltModule)
    _mark_literal_tensors(recorder, model, dispatched)
    for leaf in found if inference else ():
        leaf.val = inputs.infer_leaf(inference, leaf)  # type: ignore[arg-type]
    seen = inputs.nest(arguments, inputs.add_placeholders(recorder, found))
    if inference and not inference.borrowed:
        _check_examples(recorder.graph, arguments, found)
    replay = interpreter(recorder, model, dispatched)
    named = inference.symbols.named if inference else str
    try:
        with TRACING_LOCK, recorder.active():
            results, spec = _replay(model, replay, list(seen.values()), found)
            recorder.finish(results)
    except InputError as error:
        error.args = (named(str(error)),)
        raise
    except FxFusionError:
        raise
    except Exception as error:
        raise InputError(
            f"The graph fails at node {recorder.name} on the example inputs: {named(first_line(error))}"
        ) from error
    seal(recorder.graph, drop_unused=dispatched)
    # A layer that stays whole reads its own mode and attributes on each call.
    kept = {
        id(part) for node in recorder.graph.calls("call_module") for part in node.meta["attribute"].modules()
    }
    words = class_words(part for part in model.modules() if id(part) not in kept)
    modes = tuple(mode for mode in (False, True) if all(part.training == mode for part in model.modules()))
    terms = Terms(modes) if "training" in words else Terms()
    python_state: Callable[[], PythonState | None] = partial(PythonState, model, words, ())
    if isinstance(model, BuiltModule) and model.interface:
        model.check_state()
        terms, python_state = model.interface.terms, lambda: model._python_state
    return Captured(
        recorder.graph,
        arguments,
        found,
        spec,
        state,
        set(model.state_dict(keep_vars=True)),
        model.training,
        replay.results,
        terms=terms,
        python_state=python_state,
    )


def _replay(
    model: fx.GraphModule, replay: Interpreter, seen: list[Any], found: list[Leaf]
) -> tuple[list[Any], Any]:
    if isinstance(model, BuiltModule) and model.interface:
        # Its graph holds only for the inputs that it was built for, so it has to accept the new examples.
        if any(leaf.example is UNKNOWN for leaf in found) and model.interface.is_typed:
            raise InputError(
                "A module that was built for example inputs needs example inputs to be rewritten again"
            )
        flat = model.interface.flatten(seen)
        model.interface.check_tensors([_stand_in(item) for item in flat])
        inputs_only = [item for item, check in zip(flat, model.interface.checks) if check.is_input]
        return pytree.tree_leaves(replay.run(inputs_only)), model.interface.output_spec
    before, nesting = pytree.tree_flatten(seen)
    result = replay.run(model.graph.process_inputs(*seen))
    after, new_nesting = pytree.tree_flatten(seen)
    if nesting != new_nesting or not all(map(operator.is_, before, after)):
        raise CaptureError(
            "The graph changes a list or dict among its inputs, and that write would be lost. Pass the nn.Module "
            "that it was traced from, or return the new values."
        )
    codegen = model.graph._codegen
    if isinstance(codegen, PyTreeCodeGen) and codegen.pytree_info.out_spec is not None:
        return list(result) if isinstance(result, (tuple, list)) else [result], codegen.pytree_info.out_spec
    return pytree.tree_flatten(result)


def _stand_in(item: Any) -> Any:
    return item.node.meta.get("val") if isinstance(item, Value) else item


def _unknown_inputs(model: fx.GraphModule, signature: inspect.Signature) -> dict[str, Any]:
    codegen = model.graph._codegen
    if not isinstance(codegen, PyTreeCodeGen):
        return dict.fromkeys(signature.parameters, UNKNOWN)
    spec = codegen.pytree_info.in_spec
    nested = pytree.tree_unflatten([UNKNOWN] * spec.num_leaves, spec)
    with_keywords = len(nested) == 2 and isinstance(nested[0], tuple) and isinstance(nested[1], dict)
    return dict(zip(signature.parameters, (*nested[0], *nested[1].values()) if with_keywords else nested))


def _mark_literal_tensors(recorder: Recorder, model: fx.GraphModule, dispatched: bool) -> None:
    """A tensor that ``forward`` itself made is a constant even where the weights are not."""
    for node in model.graph.find_nodes(op="get_attr"):
        held = getattr(model, node.target, None) if node.target.startswith("_tensor_constant") else None
        lifted = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if (
            isinstance(held, torch.Tensor)
            and held._base is None
            and not held.requires_grad
            and (lifted or not dispatched)
        ):
            recorder.state[id(held)] = node.target, True
