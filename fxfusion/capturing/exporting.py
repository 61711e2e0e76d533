"""Gets an nn.Module's graph from torch.export, and reads an ExportedProgram."""

from __future__ import annotations

import contextlib
import inspect
import io
import sys
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from fxfusion.capturing import failures
from fxfusion.capturing.built import BuiltModule
from fxfusion.capturing.corrections import CORRECTIONS, Respelling, without_vmap
from fxfusion.capturing.encoders import settle_in_no_grad_regions, zero_padded_positions
from fxfusion.capturing.inputs import Leaf, fake_like, identifier
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.lifted_calls import lifting_calls
from fxfusion.capturing.lost_state import check_state
from fxfusion.capturing.lost_writes import LostWrites
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.recurrent import restore_recurrent
from fxfusion.capturing.rehearsal import Findings, Rehearsal, in_mode
from fxfusion.capturing.repeated_calls import RepeatedCalls
from fxfusion.capturing.shortcuts import shortcuts
from fxfusion.capturing.size_one import NotForOne, declared_inputs, squeezed_sizes
from fxfusion.capturing.source_lines import OWN_SOURCE_LINES
from fxfusion.capturing.stand_ins import StandIns
from fxfusion.capturing.terms import Autograd
from fxfusion.errors import CaptureError, InputError, first_line
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.shapes.inference import ShapeInference
from fxfusion.shapes.symbols import evaluate, quietly, solve_linear
from fxfusion.support.interrupts import interrupts_deferred
from fxfusion.support.module_copies import TRACING_LOCK, isolated_copy, named_tensors
from fxfusion.support.patching import torch_put_back
from fxfusion.support.signatures import signature_of
from fxfusion.support.torch_internals import is_dynamo_error, pytree, storage_id


class InferenceOnly(nn.Module):
    """No gradient is ever taken through the graph of such a module."""


class Trace(NamedTuple):
    program: ExportedProgram
    findings: Findings


def export_module(
    model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, frozen: bool
) -> ExportedProgram:
    """The program alone, which has no way to store a value."""
    program, findings = trace_module(model, args, kwargs, dynamic_shapes, frozen)
    if findings.terms.stores:
        raise CaptureError(
            f"{type(model).__name__} writes to a list, a dict or an attribute, which an ExportedProgram would not do. "
            "Return those values from forward."
        )
    return program


def trace_module(
    model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, frozen: bool, *watchers: TorchFunctionMode
) -> Trace:
    """Traces with gradients, unless the model does something else in the state that autograd has now.

    ``watchers`` see the calls that the model makes.
    """
    now = Autograd.now(pytree.tree_leaves((args, kwargs)))
    with interrupts_deferred():
        for autograd in (None, now):
            trace = _trace(model, args, kwargs, dynamic_shapes, frozen, autograd, *watchers)
            if now not in trace.findings.terms.refused:
                return trace
    raise CaptureError(
        f"What {type(model).__name__} does {now} cannot be traced. Use {failures.USE_THE_BACKEND}."
    )


def _trace(
    model: nn.Module,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    frozen: bool,
    autograd: Autograd | None,
    *watchers: TorchFunctionMode,
    in_full: bool = False,
) -> Trace:
    is_pure = isinstance(model, InferenceOnly)
    quickly = is_pure and not in_full
    name = type(model).__name__
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise CaptureError(f"{name} has lazy layers that hold no weights yet. Call it once first.")
    stand_ins, printed = StandIns(model, frozen), io.StringIO()
    failure: Exception | None = None
    # Export traces with gradients, which inference tensors refuse.
    with TRACING_LOCK, torch.inference_mode(False), isolated_copy(model, stand_ins.for_copy) as copy:
        # Export would merge two inputs that are given the same tensor.
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
        twin = copy.module
        if isinstance(twin, torch.fx.GraphModule):
            # Export would run the graph itself and skip the module's hooks.
            members = {"forward": type(twin).forward, "graph": twin.graph}
            if isinstance(twin, BuiltModule):
                members |= {name: getattr(type(twin), name) for name in ("check_state", "_train_modes")}
            twin.__class__ = type(name, (nn.Module,), members)
        _hide_annotations(twin)
        zero_padded_positions(twin)
        lost_writes = LostWrites()
        stand_ins.watch(twin)
        modes: tuple[TorchFunctionMode, ...] = (*watchers, Respelling(), stand_ins, lost_writes)
        modes = (RepeatedCalls(), *modes) if quickly else modes
        rehearsal = Rehearsal(copy, stand_ins, modes, autograd, frozen, is_pure)
        try:
            with (
                torch_put_back(),
                # When it fails, export prints the graph so far, which would bury our one line.
                contextlib.redirect_stderr(printed),
                in_mode(autograd),
                quietly(),
                OWN_SOURCE_LINES,
                CORRECTIONS,
                shortcuts(),
                lifting_calls() if quickly else contextlib.nullcontext(),
            ):
                program = torch.export.export(twin, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        except Exception as error:
            failure = error
    # A quick trace's fakes do not know what they share, which Dynamo asks of the operands of a torch.cond.
    if quickly and (rehearsal.asks_aliasing or is_dynamo_error(failure)):
        return _trace(model, args, kwargs, dynamic_shapes, frozen, autograd, *watchers, in_full=True)
    lost_writes.report(name)
    if rehearsal.refusal is not None:
        raise rehearsal.refusal
    if failure is not None:
        failure.add_note(printed.getvalue())
        raise failures.explain(model, args, kwargs, failure) from failure
    print(printed.getvalue(), end="", file=sys.stderr)
    for path, held in program.constants.items():
        program.constants[path] = stand_ins.original(held)
    restore_recurrent(program)
    _keep_replaced_buffers(program.graph)
    settle_in_no_grad_regions(program)
    findings = rehearsal.findings
    assert findings is not None, "export did not call the model through _call_impl"
    if findings.doubtful_state:
        check_state(model, program, findings.doubtful_state)
    tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
    has_gradients = not frozen or any(x.is_floating_point() or x.is_complex() for x in tensors)
    return Trace(without_vmap(program, has_gradients and not is_pure), findings)


def _hide_annotations(twin: nn.Module) -> None:
    """Export reads the signature of forward, which from Python 3.14 on evaluates its annotations."""
    forward = twin.forward
    try:
        inspect.signature(forward)
    except NameError:
        twin.forward = lambda *args, **kwargs: forward(*args, **kwargs)
        twin.forward.__signature__ = signature_of(forward)  # type: ignore[attr-defined]


def _keep_replaced_buffers(graph: torch.fx.Graph) -> None:
    """Export ends ``self.b = new`` with ``b.copy_(new)``, which would overwrite a returned old ``b``."""
    output = graph.output_node()
    stores = [
        node
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        if node.name.startswith("copy__default")  # the model's own are named copy_, copy__1 and so on
    ]
    replaced = {_memory(store.args[0]) for store in stores if len(set(map(_memory, store.args[:2]))) > 1}
    for old in output.all_input_nodes:
        if _memory(old) in replaced:
            with graph.inserting_before(stores[0]):
                kept = graph.call_function(torch.ops.aten.clone.default, (old,))
            kept.meta = dict(old.meta)
            output.replace_input_with(old, kept)


def _memory(node: Any) -> int:
    val = node.meta.get("val")
    return storage_id(val) if isinstance(val, torch.Tensor) else id(node)


def program_signature(program: ExportedProgram) -> inspect.Signature:
    positional, keywords = program.call_spec.in_spec.children()
    recorded = program.module_call_graph[0].signature
    names = list(recorded.forward_arg_names or []) if recorded else []
    names = [name for name in names if name not in keywords.context]
    if len(names) != positional.num_children:
        names = [f"arg{index}" for index in range(positional.num_children)]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *keywords.context)])


def program_state(program: ExportedProgram) -> dict[str, torch.Tensor]:
    held = program.state_dict | program.constants
    return {name: tensor for name, tensor in held.items() if isinstance(tensor, torch.Tensor)}


def order_as_exported(program: ExportedProgram, args: Any, kwargs: Any) -> list[Any]:
    try:
        return program.call_spec.in_spec.flatten_up_to((tuple(args), dict(kwargs)))
    except ValueError as error:
        raise InputError(
            f"The example inputs are not nested as the exported program's are: {first_line(error)}"
        ) from None


def infer_leaves(
    inference: ShapeInference, program: ExportedProgram, found: list[Leaf], lowest: dict[Any, int]
) -> dict[Any, Any]:
    """Gives each leaf, in the program's order, the shape that the program declares, in symbols of our own.

    Returns our size for each of the program's symbols.
    """
    declared, squeezed = declared_inputs(program), squeezed_sizes(program)
    sizes: dict[Any, Any] = {}

    def own(size: Any, example: int, leaf: Leaf, axis: int) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        expression = size.node.expr
        if (linear := solve_linear(expression)) and linear[0] not in sizes:
            symbol, scale, offset = linear
            env: Any = size.node.shape_env
            limits = program.range_constraints.get(symbol, env.var_to_range[symbol])
            low = lowest[symbol] if symbol in lowest else max(int(limits.lower), 2)
            if symbol in squeezed:
                # Unless a size of 1 is ruled out, what follows the squeeze has no shapes and is not rewritten.
                low = max(low, getattr(_dim(leaf, axis), "min", None) or 0)
            high = int(limits.upper) if limits.upper.is_Integer else None
            if lowest.get(symbol) == 2 and example == scale + offset:
                raise NotForOne(
                    f"The model does something else when axis {axis} of {leaf.label} is 1, so that size cannot be "
                    "both 1 and dynamic. Optimise it once with a static size of 1, and once with a larger example."
                )
            hint = max(low, 1, min((example - offset) // scale, high or example))
            sizes[symbol] = inference.symbols.declare(_size_name(leaf, axis), hint, low, high)
        return evaluate(expression, sizes)

    # A size may be the product of others that only later inputs have.
    for leaf, val in zip(found, declared):
        for axis, (size, example) in enumerate(
            zip(getattr(val, "shape", ()), getattr(leaf.example, "shape", ()))
        ):
            if isinstance(size, SYMBOLIC) and solve_linear(size.node.expr):
                own(size, example, leaf, axis)
    for leaf, val in zip(found, declared):
        if isinstance(val, torch.Tensor):
            if not isinstance(leaf.example, torch.Tensor) or leaf.example.ndim != val.ndim:
                raise InputError(
                    f"{leaf.label} must be a tensor with {val.ndim} axes, as when the program was exported"
                )
            shape = [own(size, leaf.example.shape[axis], leaf, axis) for axis, size in enumerate(val.shape)]
            if (leaf.example.dtype, leaf.example.device) != (val.dtype, val.device):
                raise InputError(
                    f"{leaf.label} must be {val.dtype} on {val.device}, as when the program was exported"
                )
            leaf.val = fake_like(inference, leaf.example, shape)
            leaf.layout_matters = True
        elif isinstance(val, SYMBOLIC):
            leaf.val = own(val, leaf.example, leaf, 0)
        elif leaf.example != val and leaf.example == leaf.example:
            raise InputError(f"{leaf.label} is {leaf.example!r}, but the program was exported with {val!r}")
    for size in squeezed:
        # Only a size of its own has been looked into at 1, and not one such as n - 1.
        if size not in sizes and size.free_symbols <= sizes.keys():
            bool(evaluate(size, sizes) == 1)  # this leaves a guard
    return sizes


def _dim(leaf: Leaf, axis: int) -> Any:
    dims = dict(enumerate(leaf.dims)) if isinstance(leaf.dims, (tuple, list)) else leaf.dims
    return dims.get(axis) if isinstance(dims, dict) else dims


def _size_name(leaf: Leaf, axis: int) -> str:
    dim = _dim(leaf, axis)
    return getattr(getattr(dim, "root", dim), "__name__", f"{identifier(leaf.label)}_{axis}")


def replay(
    recorder: Recorder, program: ExportedProgram, model: nn.Module | None, user_inputs: list[Any]
) -> tuple[list[Any], dict[torch.fx.Node, Any]]:
    """Records the program's graph. Gives its flat outputs, and what each of its nodes became."""
    held = program.state_dict | program.constants
    own = dict(named_tensors(model)) if model is not None else {}
    remaining, inputs, by_name = iter(user_inputs), [], {}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if spec.kind == InputKind.USER_INPUT:
            item = next(remaining)
        elif spec.kind == InputKind.TOKEN:
            raise CaptureError(
                "The program holds effect tokens; pass it as exported, before run_decompositions()"
            )
        else:
            item = (
                held[spec.target]
                if spec.kind == InputKind.CONSTANT_TENSOR
                else own.get(spec.target, held[spec.target])
            )
            if isinstance(item, torch.Tensor):
                if any(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users):
                    recorder.state[id(item)] = "constant", True
                item = recorder.graph.value(recorder.tensor(item))
        inputs.append(item)
        by_name[spec.target or spec.arg.name] = item
    outputs, interpreter = [], Interpreter(recorder, program.graph_module)
    for spec, result in zip(program.graph_signature.output_specs, interpreter.run(inputs)):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        else:
            by_name[spec.target].detach().copy_(result)
    return outputs, interpreter.results
