"""Every key of ``node.meta`` that fxfusion writes or reads. A key that marks a node counts by its presence."""

from __future__ import annotations

from typing import Any, Literal, TypedDict


class Source(TypedDict, total=False):
    """Where in the model a node came from. New nodes inherit these."""

    stack_trace: str
    nn_module_stack: dict[str, Any]
    forward_source: str  # the file and line of the forward, for a node without a stack trace


class Type(TypedDict, total=False):
    val: Any  # the fake result; absent if it cannot be inferred
    kind: str  # "tensor", "ints" and so on, for a node without a val
    example_value: Any  # Dynamo's fake result
    tensor_dict: dict[str, Any]  # Dynamo's notes on an input


class Constness(TypedDict, total=False):
    attribute: Any  # the tensor, module or Graph that a get_attr or call_module stands for
    fixed: bool  # it depends on frozen tensors and literals alone
    computed: Any  # its real value, once someone has asked for it
    outer: Any  # for a placeholder of a body or a replacement, the Value that it stands for


class Effects(TypedDict, total=False):
    opaque: bool  # it may write or alias anything that it can reach
    random: bool  # it may draw random numbers
    aliases: bool  # on the example, its result shares memory with an operand
    allocates: bool  # it is no op, but its results are new memory
    differentiable: bool  # it is a region that runs torch's ops when a gradient is needed
    takes_empty: bool  # it is no op of torch, but takes a size of 0 as they do
    views_of: list[int]  # it is no op, and its results may share memory with just these operands
    writes_to: list[int]  # it is no op, and writes to just these operands
    ordered: bool  # it is no op, and runs a collective or the like
    apart_from: set[str]  # the other inputs of a branch with which this one shares no element
    scratch: bool  # nobody reads what a branch leaves in this input
    on_copies: bool  # a custom op after functionalisation: what it would write comes as new versions
    bodies: list[Any]  # the Graphs that it runs
    fused: bool  # match.fuse() made it
    kept: bool  # keep() made it


class Emitting(TypedDict, total=False):
    any_layout: bool  # of a region whose result does not depend on the strides of its operands
    operand_layouts: list[Any]  # the fakes whose strides its operands must have
    keeps_layout: Literal["same", "restore"]  # the strides of its result can be observed
    own_memory: list[bool]  # for the output node: which results shared memory with no other
    dtype_of_input: bool  # it was in place, so its result has its first operand's dtype
    as_written: tuple[str, Any, Any]  # the call as it was spelt, for operands that may not be tensors


class History(TypedDict, total=False):
    origin: Any  # an Origin: the passes that made it, and the model's nodes that it replaced
    made_by: tuple[str, int]  # the last pass, and the number of its rewrite
    extended_by: set[str]  # the passes that have inserted something after it
    group: str  # in an engine's region: the match.fuse() that it was part of
    user_rewrite: Any  # a UserRewrite, which built-in passes must not undo
    carried_over: Literal["output", "inner"]  # in a replacement: a copy of a matched node that it reads


class InPatterns(TypedDict, total=False):
    form: Any  # what a word of the pattern language was given besides values
    in_place: bool  # it was written as an in-place op
    returned: bool  # it is a result of the pattern
    starred: bool  # it stands for several sizes, as in view(*x.shape[:-1], 2)
    any_rank: bool  # an interpolate that does not say how many axes it has


class InDataflow(TypedDict, total=False):
    body: Any  # the Graph of a composite
    recorded: Any  # the fake result that the caller's graph had for it
    first_operands: Any  # the types of its operands before any edit
    stands_in: str  # why a placeholder stands for a node that was not read


class InEditor(TypedDict, total=False):
    subnet: Any  # the step that it calls
    inside: Any  # the containers that it was traced in
    kept_whole: str  # why a layer was not traced
    is_size: bool
    guards: dict[Any, None]  # the checks that a value must pass, as an ordered set


class NodeMeta(Source, Type, Constness, Effects, Emitting, History, InPatterns, InDataflow, InEditor):
    """tests/ir/test_meta.py holds the source to these keys."""


class ModuleMeta(TypedDict, total=False):
    """The keys of a GraphModule's own ``meta``."""

    _checkpoint_context_fn: Any  # Dynamo's, on the body of an activation checkpoint
    alone: bool  # a region is all the graph's work
    example_inputs: Any  # real values for a region, while it is compiled
    rewritten: bool  # fxfusion.dataflow wrote it


SOURCE_KEYS = tuple(Source.__annotations__)
# These hold only in the graph that the node is in, so a copy of the node leaves them behind.
CACHED_KEYS = ("fixed", "computed")
