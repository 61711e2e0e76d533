"""Gets an nn.Module's graph from torch.export, and reads an ExportedProgram."""

from __future__ import annotations

import contextlib
import inspect
import io
import sys
import threading
import traceback
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fxfusion.capturing.inputs import Leaf, fake_like, identifier
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.lost_writes import LostWrites
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.size_one import declared_inputs
from fxfusion.ir.literals import SYMBOLIC
from fxfusion.shapes.inference import ShapeInference
from fxfusion.shapes.symbols import evaluate, quietly, solve_linear
from fxfusion.support.errors import CaptureError, InputError, first_line
from fxfusion.support.module_copies import named_tensors, structural_copy
from fxfusion.support.torch_internals import pytree, storage_id

# Export patches nn.Module for the whole process while it traces.
TRACING_LOCK = threading.RLock()


def export_module(
    model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, frozen: bool
) -> ExportedProgram:
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    originals: dict[int, torch.Tensor] = {}

    def protect(tensor: torch.Tensor) -> torch.Tensor:
        # Export swaps parameters and buffers for fakes, but really runs in-place ops on other attributes.
        is_safe = id(tensor) in registered and not tensor.is_inference()
        if is_safe and not (frozen and tensor.requires_grad):
            return tensor
        twin = tensor.detach() if is_safe else tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            # Autograd would refuse some writes that a model made for inference is free to make.
            twin = nn.Parameter(twin, tensor.requires_grad and not frozen)
        originals[id(twin)] = tensor
        return twin

    with torch.inference_mode(False):  # export traces with gradients, which inference tensors refuse
        # Export would merge two inputs that are given the same tensor.
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs))
        twin = structural_copy(model, protect)
    if isinstance(twin, torch.fx.GraphModule):
        # Export would run the graph itself and skip the module's hooks.
        twin.__class__ = type(type(model).__name__, (nn.Module,), {"forward": type(model).forward})
    # When it fails, export prints the graph so far, which would bury our one line.
    printed, lost = io.StringIO(), LostWrites(twin)
    try:
        with (
            TRACING_LOCK,
            contextlib.redirect_stderr(printed),
            torch.inference_mode(False),
            torch.enable_grad(),
            quietly(),
            lost,
        ):
            program = torch.export.export(twin, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        lost.report(type(model).__name__)
        error.add_note(printed.getvalue())
        raise _explain(model, args, kwargs, error) from error
    lost.report(type(model).__name__)
    print(printed.getvalue(), end="", file=sys.stderr)
    for name, held in program.constants.items():
        program.constants[name] = originals.get(id(held), held)
    _keep_replaced_buffers(program.graph)
    return program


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


def _explain(model: nn.Module, args: Any, kwargs: Any, error: Exception) -> Exception:
    name = type(model).__name__
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if f.name == "forward" and "/torch/" not in f.filename
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            structural_copy(model, lambda x: x if isinstance(x, nn.Parameter) else x.clone())(*args, **kwargs)
    except Exception as eager_error:
        if not any(tensor.is_meta for tensor in model.parameters()):
            return InputError(f"{name} itself fails on the example inputs{where}: {first_line(eager_error)}")
    text, hint = str(error), ""
    if "Cache" in text:
        hint = " Hugging Face decoders can be captured only with use_cache=False."
    elif "not a known type" in text or "register_dataclass" in text or "pytree" in text:
        hint = " Register a dataclass among its inputs or outputs with torch.export.register_dataclass."
    elif "data-dependent" in text:
        hint = " It branches on a tensor's contents: use torch.cond, or torch.compile(model, backend='fxfusion')."
    elif "is a view and is being modified inplace" in text:
        hint = " It runs only without gradients: pass freeze=True."
    elif "Constraints violated" in text or "conflicts between user-specified" in text:
        hint = "".join(f" {line.strip(' -')}" for line in text.splitlines()[1:2])
    return CaptureError(f"torch.export cannot capture {name}{where}: {first_line(error)}{hint}")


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
    inference: ShapeInference, program: ExportedProgram, found: list[Leaf], never_one: set[Any]
) -> None:
    """Gives each leaf, in the program's order, the shape that the program declares, in symbols of our own.

    torch's own checks let a size of 1 into a range that starts at 2, and so do ours, but for ``never_one``.
    """
    declared = declared_inputs(program)
    sizes: dict[Any, Any] = {}

    def own(size: Any, example: int, leaf: Leaf, axis: int) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        expression = size.node.expr
        if (linear := solve_linear(expression)) and linear[0] not in sizes:
            symbol, scale, offset = linear
            env: Any = size.node.shape_env
            limits = program.range_constraints.get(symbol, env.var_to_range[symbol])
            low = 1 if symbol not in never_one and limits.lower <= 2 else max(int(limits.lower), 2)
            high = int(limits.upper) if limits.upper.is_Integer else None
            if symbol in never_one and example == scale + offset:
                raise CaptureError(
                    f"The model does something else when axis {axis} of {leaf.label} is 1, so that size cannot be "
                    "both 1 and dynamic. Optimise it once with a static size of 1, and once with a larger example."
                )
            hint = max(low, min((example - offset) // scale, high or example))
            sizes[symbol] = inference.symbols.declare(_size_name(leaf, axis), hint, low, high)
        return evaluate(expression, sizes)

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


def _size_name(leaf: Leaf, axis: int) -> str:
    dims = dict(enumerate(leaf.dims)) if isinstance(leaf.dims, (tuple, list)) else leaf.dims
    dim = dims.get(axis) if isinstance(dims, dict) else dims
    return getattr(getattr(dim, "root", dim), "__name__", f"{identifier(leaf.label)}_{axis}")


def assume_guards(program: ExportedProgram, found: list[Leaf]) -> None:
    """Runs the checks that export derived on our symbols, which turns them into our own guards."""
    if getattr(program, "_guards_code", None) and program.example_inputs is not None:
        check = getattr(program.module(), "_guards_fn", None)
        try:
            if check is not None:
                check(*(leaf.example if leaf.val is None else leaf.val for leaf in found))
        except AssertionError as error:
            raise InputError(
                f"The example inputs do not fit the exported program: {first_line(error)}"
            ) from None


def replay(
    recorder: Recorder, program: ExportedProgram, model: nn.Module | None, user_inputs: list[Any]
) -> list[Any]:
    """Records the program's graph, and gives its flat outputs."""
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
    outputs = []
    for spec, result in zip(
        program.graph_signature.output_specs, Interpreter(recorder, program.graph_module).run(inputs)
    ):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        else:
            by_name[spec.target].detach().copy_(result)
    return outputs
