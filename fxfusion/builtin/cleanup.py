"""Dead code, constant folding and common subexpressions. In the default pipeline they follow every stage."""

from typing import Any

from fxfusion import REG_FUSION_PASS, FusionBasePass, Graph, SubgraphBoundary, SubgraphRewriter, Value


@REG_FUSION_PASS(name="builtin.DeadCode")
class DeadCode(FusionBasePass):
    """A pure call whose result nobody reads is removed.

    The call is an ATen op, or a custom op in ``ops.POINTWISE``, that writes nothing, draws no random numbers and
    asserts nothing.
    """

    cleans_up = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        for node in reversed(graph.nodes):
            if not node.erased and not node.users and node.is_pure:
                rewriter.replace(SubgraphBoundary([node]), lambda *inputs: ())


@REG_FUSION_PASS(name="builtin.FoldConstants")
class FoldConstants(FusionBasePass):
    """A pure call on constants is computed once, and its result is stored.

    Weights count as constants only when frozen. Nothing writes to the operands or the result, the caller does
    not get the result, and it is at most 4 MiB larger than the operands.
    """

    cleans_up = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        # From the end, so that a whole chain of constants goes in one rewrite.
        for node in reversed(graph.nodes):
            if not node.erased and node.users and (known := node.constant) is not None:
                rewriter.replace(SubgraphBoundary([node]), lambda *inputs, known=known: known)


@REG_FUSION_PASS(name="builtin.CommonSubexpressions")
class CommonSubexpressions(FusionBasePass):
    """A pure call that repeats an earlier one reuses its result.

    Operands and literals are exactly the same, so 2 is not 2.0. Nothing writes to the operands or to either
    result, and the caller does not get both results.
    """

    cleans_up = True

    def run(self, graph: Graph) -> None:
        rewriter = SubgraphRewriter(graph)
        earlier: dict[Any, Value] = {}
        for node in graph.nodes:
            if node.erased or not node.is_pure or not node.users:
                continue
            if graph.written and any(value.is_written for value in (node, *node.inputs)):
                continue
            first = earlier.setdefault(node.call_key, node)
            if first.erased:
                first = earlier[node.call_key] = node
            if first is node or "empty" in node.op:
                continue
            if node.is_tensor:
                rewriter.replace(SubgraphBoundary([node]), lambda *inputs, first=first: first)
                continue
            # Of a call with several results, each that the earlier call also gives is reused.
            results = {item["index"]: item for item in first.users if item.op == "getitem"}
            for item in node.users:
                if item.op == "getitem" and item["index"] in results:
                    rewriter.replace(
                        SubgraphBoundary([item]), lambda *inputs, same=results[item["index"]]: same
                    )
