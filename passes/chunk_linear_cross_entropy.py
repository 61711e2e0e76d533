"""cross_entropy(linear(x, weight), target) = linear_cross_entropy(x, weight, target), a few rows at a time.

The logits are never whole in memory: each chunk gives its share of the loss and of both gradients, and is dropped.
Nothing else reads the logits, and the loss is a plain mean.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfusion import REG_FUSION_PASS, Match, PatternFusionPass, Reject, call, maybe, ops, pattern

ROWS = 256


def in_chunks(x: Tensor, weight: Tensor, target: Tensor, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and its gradients for ``x`` and for ``weight``."""
    loss, for_x, for_weight = x.new_zeros(()), torch.empty_like(x), torch.zeros_like(weight)
    count, buffer = (target != ignored).sum(), x.new_empty(min(ROWS, len(x)), len(weight))
    for rows, wanted, for_rows in zip(x.split(ROWS), target.split(ROWS), for_x.split(ROWS)):
        scores = torch.mm(rows, weight.T, out=buffer[: len(rows)])
        torch.log_softmax(scores, -1, out=scores)
        loss += F.nll_loss(scores, wanted, ignore_index=ignored, reduction="sum")
        counted = (wanted != ignored)[:, None]
        share = counted.to(x.dtype) / count.clamp(min=1)
        for_scores = scores.exp_().mul_(share).scatter_add_(1, wanted[:, None] * counted, -share)
        torch.mm(for_scores, weight, out=for_rows)
        for_weight.addmm_(for_scores.T, rows)
    return loss / count, for_x, for_weight


def save_gradients(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


@torch.autograd.function.once_differentiable
def backward(ctx: Any, for_loss: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
    is_scaled = for_loss.item() != 1  # a product would be a second tensor of the weight's size
    return *(gradient * for_loss if is_scaled else gradient for gradient in ctx.saved_tensors), None, None


if not hasattr(torch.ops.fxfusion_examples, "linear_cross_entropy"):
    op = torch.library.custom_op("fxfusion_examples::linear_cross_entropy", in_chunks, mutates_args=())
    op.register_fake(
        lambda x, weight, *rest: (x.new_empty(()), torch.empty_like(x), torch.empty_like(weight))
    )
    op.register_autograd(backward, setup_context=save_gradients)


@REG_FUSION_PASS(default=False)
class ChunkLinearCrossEntropy(PatternFusionPass):
    @pattern
    def loss(self, x: Tensor, weight: Tensor, target: Tensor, ignored: int) -> Tensor:
        logits = maybe(F.linear(x, weight).float(), lambda logits: call(ops.RESHAPE, logits))
        return F.cross_entropy(logits, target, ignore_index=ignored)

    def meet_requirements(self, match: Match) -> Any:
        logits = match.outputs[0]["input"]
        if match["x"].dtype not in (torch.float32, torch.float64) or logits.dtype != match["x"].dtype:
            return Reject("the chunks would be added up in 16 bits")
        is_plain = (
            logits.ndim == 2 and logits.shape[1] == match["weight"].shape[0] and match["target"].ndim == 1
        )
        return is_plain or Reject("the logits are not one row for each target")

    def replacement(self, match: Match) -> Any:
        rows = match["x"].reshape(-1, match["x"].shape[-1])
        operands = rows, match["weight"], match["target"], match["ignored"]
        return torch.ops.fxfusion_examples.linear_cross_entropy(*operands)[0]
