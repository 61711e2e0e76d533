"""A loop that sends each token through its experts and adds up the results = experts(x, ids, gates, up, down).

Each expert is linear, SiLU, linear without biases. The loop has one turn for each expert, in the order of their ids.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, Reject, call, capture, chain, pattern


def reference(x: Tensor, ids: Tensor, gates: Tensor, up: Tensor, down: Tensor) -> Tensor:
    result = torch.zeros_like(x)
    for number in ids.unique().tolist():
        if 0 <= number < len(up):
            token, choice = torch.where(ids == number)
            output = F.linear(F.silu(F.linear(x[token], up[number])), down[number])
            result.index_add_(0, token, output * gates[token, choice, None])
    return result


if not hasattr(torch.ops.fxfusion_examples, "experts"):
    op = torch.library.custom_op("fxfusion_examples::experts", reference, mutates_args=())
    op.register_fake(lambda x, *rest: torch.empty_like(x))


@REG_FUSION_PASS(default=False)
class FuseExperts(PatternFusionPass):
    @pattern
    def loop(self, x: Tensor, ids: Tensor, gates: Tensor) -> Any:
        def expert(result: Tensor) -> Tensor:
            token, choice = torch.where(capture("tests", call("eq", ids)))
            hidden = F.silu(capture("up", call("linear", x[token], bias=None)))
            output = capture("down", call("linear", hidden, bias=None))
            return result.index_add(0, token, output * gates[token, choice, None])

        return chain(torch.zeros_like(x), expert, at_least=2)

    def meet_requirements(self, match: Match) -> Any:
        if not self.context.frozen:
            return Reject("the weights are not frozen, and would be stacked on each call")
        if len({tuple(layer["weight"].shape) for layer in match["up"]}) > 1:
            return Reject("the experts differ in width")
        numbers = [test["other"] for test in match["tests"]]
        return numbers == [*range(len(numbers))] or Reject("the experts are not numbered from 0 up")

    def replacement(self, match: Match) -> Any:
        up, down = (torch.stack([layer["weight"] for layer in match[name]]) for name in ("up", "down"))
        return torch.ops.fxfusion_examples.experts(match["x"], match["ids"], match["gates"], up, down)
