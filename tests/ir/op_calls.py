"""One call to each op of the families that safety rests on. It takes two float tensors of the shape SHAPE."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten
SHAPE = 2, 4, 16, 16
INDEX = torch.tensor([1, 0])
PLACES = torch.arange(16).flip(0).expand(SHAPE)
MASK = torch.arange(16) % 3 == 0
CHANNELS = torch.linspace(0.5, 2, 4)


def of_rank(x, rank):
    return x[:, :, 0] if rank == 1 else x if rank == 2 else x.unflatten(2, (4, 4))


def rank_in(name):
    return next(int(letter) for letter in name if letter.isdigit())


def windowed(op, x, *arguments):
    rank = rank_in(op.__name__)
    return op(of_rank(x, rank), *([each] * rank for each in arguments))


def convolved(op, x, y):
    rank = rank_in(op.__name__)
    return op(of_rank(x, rank), of_rank(torch.cat([y, y]), rank)[(..., *[slice(2)] * rank)])


def recurrent(kind, x):
    torch.manual_seed(0)
    with torch.no_grad():
        return kind(16, 4)(x[0])[0]


def ranked(*stems):
    return " ".join(stem.format(rank) for stem in stems for rank in (1, 2, 3))


_CALLS = {
    """relu gelu silu sigmoid tanh hardtanh hardswish hardsigmoid leaky_relu elu celu selu mish softplus log_sigmoid
    hardshrink softshrink neg positive abs sign sgn reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit
    erf erfc erfinv lgamma digamma sinc sin cos tan asin acos atan sinh cosh asinh acosh atanh deg2rad rad2deg floor
    ceil round trunc frac signbit nan_to_num isnan isinf isfinite isposinf isneginf logical_not flatten squeeze mT
    numpy_T unbind diagonal alias detach lift_fresh_copy contiguous clone tril triu glu zeros_like ones_like
    sym_numel all any angle rrelu i0 special_erfcx special_log_ndtr special_ndtri""": lambda op, x, y: op(x),
    """add sub mul div floor_divide remainder fmod pow logaddexp logaddexp2 xlogy hypot atan2 copysign nextafter
    clamp clamp_min clamp_max maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor matmul
    expand_as reshape_as copy mse_loss float_power ldexp heaviside""": lambda op, x, y: op(x, y),
    "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift": lambda op, x, y: op(
        x.int(), y.abs().int()
    ),
    "__lshift__ __rshift__": lambda op, x, y: op(x.int(), 2),
    "bitwise_not": lambda op, x, y: op(x.int()),
    "lerp addcmul addcdiv": lambda op, x, y: op(x, y, y),
    "scaled_dot_product_attention": lambda op, x, y: op(x, y, y),
    "where": lambda op, x, y: op(MASK, x, y),
    "masked_fill": lambda op, x, y: op(x, MASK, 2.0),
    "threshold": lambda op, x, y: op(x, 0.5, 2.0),
    "sum mean var std var_mean std_mean amax amin logsumexp flip": lambda op, x, y: op(x, [2, 3]),
    "norm linalg_vector_norm": lambda op, x, y: op(x, 2, [2, 3]),
    """softmax log_softmax cumsum max min argmax argmin sort unsqueeze sym_size full_like""": lambda op, x, y: (
        op(x, 1)
    ),
    """topk split chunk tensor_split pixel_shuffle pixel_unshuffle channel_shuffle group_norm""": lambda op, x, y: (
        op(x, 2)
    ),
    "dropout feature_dropout alpha_dropout feature_alpha_dropout": lambda op, x, y: op(x, 0.5, False),
    ranked(
        "max_pool{}d",
        "max_pool{}d_with_indices",
        "avg_pool{}d",
        "adaptive_max_pool{}d",
        "adaptive_avg_pool{}d",
    )
    + " _adaptive_avg_pool2d _adaptive_avg_pool3d": lambda op, x, y: windowed(op, x, 2),
    ranked("upsample_nearest{}d"): lambda op, x, y: windowed(op, x, 19),
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d": lambda op, x, y: (
        windowed(_aligning(op), x, 19)
    ),
    "reflection_pad1d replication_pad1d": lambda op, x, y: op(x[0], [1, 2]),
    "reflection_pad2d replication_pad2d pad constant_pad_nd": lambda op, x, y: op(x, [1, 2, 2, 1]),
    ranked("conv{}d", "conv_transpose{}d"): convolved,
    "convolution": lambda op, x, y: op(x, y, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1),
    "linear": lambda op, x, y: op(x, y[0, 0], y[0, 0, 0]),
    "addmm": lambda op, x, y: op(x[0, 0], x[0, 1], y[0, 0]),
    "baddbmm": lambda op, x, y: op(x[0], x[1], y[0]),
    "einsum": lambda op, x, y: op("abij,abkj->aik", [x, y]),
    "reshape new_zeros new_ones": lambda op, x, y: op(x, [8, 256]),
    "new_full": lambda op, x, y: op(x, [3], 2.0),
    "empty_like": lambda op, x, y: op(x).zero_(),
    "new_empty": lambda op, x, y: op(x, [3]).zero_(),
    "unflatten": lambda op, x, y: op(x, 1, [2, 2]),
    "permute": lambda op, x, y: op(x, [3, 1, 0, 2]),
    "transpose movedim select slice": lambda op, x, y: op(x, 1, 0),
    "t": lambda op, x, y: op(x[0, 0]),
    "narrow": lambda op, x, y: op(x, 1, 0, 2),
    "unfold": lambda op, x, y: op(x, 2, 3, 1),
    "expand broadcast_to": lambda op, x, y: op(x, [2, *SHAPE]),
    "repeat tile": lambda op, x, y: op(x, [1, 2, 1, 2]),
    "repeat_interleave": lambda op, x, y: op(x, 2, 1),
    "roll": lambda op, x, y: op(x, [3]),
    "broadcast_tensors cat stack hstack vstack": lambda op, x, y: op([x, y]),
    "getitem": lambda op, x, y: x.unbind()[0],
    "index": lambda op, x, y: op(x, [None, INDEX]),
    "index_select": lambda op, x, y: op(x, 1, INDEX),
    "gather": lambda op, x, y: op(x, 3, PLACES),
    "embedding": lambda op, x, y: op(x[0, 0], INDEX),
    "index_put": lambda op, x, y: op(x, [INDEX[:1]], y[:1]),
    "index_copy index_add": lambda op, x, y: op(x, 1, INDEX + 2, y[:, :2]),
    "scatter scatter_add": lambda op, x, y: op(x, 3, PLACES, y),
    "select_scatter": lambda op, x, y: op(x, y[0], 0, 1),
    "slice_scatter": lambda op, x, y: op(x, y[:1], 0, 1),
    "im2col": lambda op, x, y: F.unfold(x, 2),
    "to": lambda op, x, y: x.double(),
    "prelu": lambda op, x, y: op(x, CHANNELS),
    "layer_norm rms_norm": lambda op, x, y: op(x, [16], y[0, 0, 0]),
    "native_layer_norm": lambda op, x, y: op(x, [16], None, None, 1e-5),
    "batch_norm": lambda op, x, y: F.batch_norm(x, CHANNELS, CHANNELS),
    "_native_batch_norm_legit_no_training": lambda op, x, y: op(x, None, None, CHANNELS, CHANNELS, 0.1, 1e-5),
    "instance_norm": lambda op, x, y: F.instance_norm(x),
    "lstm": lambda op, x, y: recurrent(torch.nn.LSTM, x),
    "gru": lambda op, x, y: recurrent(torch.nn.GRU, x),
    "cross_entropy_loss nll_loss_nd": lambda op, x, y: op(x, PLACES[:, 0] % 4),
    "item": lambda op, x, y: op(x[1, 2, 3, 4]),
    "_assert_async": lambda op, x, y: op(x[1, 2, 3, 4] < 1e9),
    "_assert_tensor_metadata": lambda op, x, y: op(x, dtype=x.dtype),
}
_BY_NAME = {name: call for names, call in _CALLS.items() for name in names.split()}


def _aligning(op):
    def call(x, size):
        return op(x, size, True)

    call.__name__ = op.__name__
    return call


def results(name, x, y):
    """The op's results, as a list of tensors."""
    given = _BY_NAME[name](getattr(aten, name, None), x, y)
    return [
        torch.as_tensor(each)
        for each in (given if isinstance(given, (tuple, list)) else [given])
        if each is not None
    ]
