import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight

from fxfusion import optimize
from fxfusion.testing import assert_fires, assert_refused

PIECES = "builtin.BatchPieces"

# Each takes a piece [3, 3], a piece of another tensor, a shared [3, 3] and a constant [3] of its own.
CALLS = {
    "activation": lambda x, y, shared, own: F.leaky_relu(x, 0.3),
    "scaled subtraction": lambda x, y, shared, own: torch.sub(shared, x, alpha=3),
    "two pieces": lambda x, y, shared, own: x / y.exp(),
    "own constant": lambda x, y, shared, own: x * own,
    "wider operand": lambda x, y, shared, own: x + shared[:, None],
    "softmax": lambda x, y, shared, own: x.softmax(0).log_softmax(-1),
    "reductions": lambda x, y, shared, own: x.mean(0, keepdim=True).amax(1),
    "spreads": lambda x, y, shared, own: x.var(0, unbiased=False, keepdim=True).logsumexp(1),
    "views": lambda x, y, shared, own: x.T[1:].reshape(3, 2)[1].exp(),
    "layer norm": lambda x, y, shared, own: F.layer_norm(x, (3,), own, shared[0]),
    "prelu": lambda x, y, shared, own: F.prelu(x, own),
    "matmul": lambda x, y, shared, own: x @ shared,
    "matmul on the right": lambda x, y, shared, own: shared @ x,
    "matmul of pieces": lambda x, y, shared, own: x @ y,
    "matmul with a vector": lambda x, y, shared, own: x @ own,
    "implicit einsum": lambda x, y, shared, own: torch.einsum("kj,ji", x, shared),
    "dot products": lambda x, y, shared, own: (x * shared).sum(0),
    "multiply and sum": lambda x, y, shared, own: (x[..., None] * shared).sum(1, keepdim=True),
}


def on_pieces(call, axis):
    def forward(self, x, y, shared):
        shared = shared.sin()
        pieces = zip(x.cos().unbind(axis), y.cos().unbind(axis - 1), (self.a, self.b, self.c))
        return [call(piece, other, shared, own).atan() for piece, other, own in pieces]

    return Fn(forward, a=weight(3), b=weight(3), c=weight(3))


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("name", CALLS)
def test_one_call_serves_all_pieces(name, axis):
    model = on_pieces(CALLS[name], axis)
    examples = torch.randn(3, 3, 3), torch.randn(3, 3, 3), torch.randn(3, 3)
    module = optimize(model, examples, passes=[PIECES, "builtin.DeadCode", "builtin.CommonSubexpressions"])
    torch.testing.assert_close(module(*examples), model(*examples))
    # The last call of each piece is batched only if all those before it are.
    assert (ops(module)["atan"], ops(module)["unbind"]) == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_gates_that_mix_one_tensor_become_one_matmul(dtype):
    model = Fn(lambda self, gates, x: [(gate * x).sum(1) for gate in gates.unbind(1)])
    examples = torch.rand(4, 4, 4, 1, dtype=dtype), torch.rand(4, 4, 4, dtype=dtype)
    assert ops(assert_fires(PIECES, model, examples).module)["matmul"] == 1


def test_gradients_and_dynamic_sizes():
    model = Fn(lambda self, x: [piece.tanh().softmax(0) for piece in x.split(2, 1)])
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    assert_fires(PIECES, model, (torch.randn(3, 6),), times=2, gradients=True, dynamic_shapes=dynamic)


@pytest.mark.parametrize(
    "calls",
    [
        (F.gelu, lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x.softmax(0), lambda x: x.softmax(1)),
        (lambda x: torch.einsum("ii,ij->j", x, x),) * 2,
    ],
)
def test_calls_that_differ_or_have_no_batched_form_stay(calls):
    model = Fn(lambda self, x: [call(piece) for call, piece in zip(calls, x.unbind())])
    assert_fires(PIECES, model, (torch.randn(2, 2, 2),), times=0)


def test_two_of_many_pieces_are_not_worth_a_slice():
    model = Fn(lambda self, x: [piece.sigmoid() for piece in x.chunk(4, 1)[:2]])
    assert_fires(PIECES, model, (torch.randn(2, 8),), times=0)


def test_a_piece_that_is_written_in_between_is_refused():
    def forward(self, x):
        a, b = x.exp().unbind()
        first = a.tanh()
        b[0].zero_()
        return first, b.tanh()

    assert_refused(PIECES, Fn(forward), (torch.randn(2, 3),), "mutation")


def test_pieces_of_a_tensor_split_are_batched_unless_they_overlap():
    def pieces(*indices):
        return Fn(lambda self, x: [piece.tanh() for piece in x.tensor_split(indices)])

    assert ops(assert_fires(PIECES, pieces(1, 4), (torch.randn(6, 3),)).module)["tanh"] == 1
    assert_refused(PIECES, pieces(4, 1), (torch.randn(6, 3),), "side by side")
