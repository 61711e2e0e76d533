"""Calls for each kernel, at sizes on both sides of its tiles, panels, chunks and blocks."""

import torch
import torch.nn.functional as F
from helpers import weight
from targets.codegen.together import case
from torch import nn


def exact_in(dtype, layer):
    layer.weight.data = layer.weight.data.to(dtype).float()
    return layer


def tied(dtype):
    def forward(m, ids):
        return F.linear(m.table(ids).tanh(), m.table.weight)

    ids = torch.tensor([[0, 69, 15, 16], [64, 63, 7, 33]])
    return case(forward, ids, table=exact_in(dtype, nn.Embedding(70, 13)))


def products():
    return {
        **{f"{rows} rows": case(nn.Linear(19, 37), [rows, 19]) for rows in (1, 2, 3, 7, 8, 61)},
        "one column": case(nn.Linear(5, 1, bias=False), [2, 3, 5]),
        "whole panels": case(nn.Linear(8, 128), [13, 8]),
        "several chunks of depth": case(nn.Linear(4201, 33), [5, 4201]),
        "weights beyond the cache": case(nn.Linear(130, 401), [215, 130]),
        "strided rows": case(lambda m, x: m.layer(x[:, 1:, 2:11]), [2, 4, 12], layer=nn.Linear(9, 20)),
        "transposed rows": case(lambda m, x: m.layer(x.mT), [2, 9, 4], layer=nn.Linear(9, 20)),
        **{
            f"{rows} rows in {dtype}": case(exact_in(dtype, nn.Linear(depth, 70)), [rows, depth])
            for dtype in (torch.bfloat16, torch.float16)
            for rows, depth in ((1, 21), (9, 2101))
        },
        **{f"tied in {dtype}": tied(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)},
        "batched": case(lambda m, x, y: x @ y, [2, 3, 7, 5], [2, 3, 5, 19]),
        "broadcast batches": case(lambda m, x, y: x @ y.mT, [2, 1, 4, 5], [3, 70, 5]),
        "batched weights": case(
            lambda m, x: torch.baddbmm(m.b, x, m.w), [3, 4, 9], w=weight(3, 9, 21), b=weight(3, 1, 21)
        ),
        "scaled": case(lambda m, x, y, z: torch.addmm(z, x, y, beta=0.5, alpha=-2), [4, 6], [6, 9], [4, 1]),
        "vectors": case(lambda m, x, v: (x @ v, v @ x.mT, x @ v[:, None], v @ v), [2, 5, 11], [11]),
    }


def convs():
    return {
        "stem": case(nn.Conv2d(3, 20, 7, 2, 3), [2, 3, 17, 14]),
        "1x1": case(nn.Conv2d(17, 35, 1), [2, 17, 5, 7]),
        "1x1 with a stride": case(nn.Conv2d(9, 8, 1, 2, bias=False), [1, 9, 7, 6]),
        "strided and dilated": case(nn.Conv2d(9, 18, (3, 2), (2, 1), (1, 3), (1, 2)), [3, 9, 8, 7]),
        "windows in the padding": case(nn.Conv2d(8, 5, 2, 1, 3), [1, 8, 1, 2]),
        "uneven padding": case(nn.Conv2d(8, 6, (2, 4), padding="same"), [1, 8, 5, 6]),
        "patches": case(nn.Conv2d(3, 24, 8, 8), [2, 3, 16, 25]),
        "several chunks of taps": case(nn.Conv2d(300, 17, 3, 2, 1), [1, 300, 5, 5]),
        "wide groups": case(nn.Conv2d(6, 51, 3, padding=1, groups=3), [2, 6, 5, 4]),
        "narrow groups": case(nn.Conv2d(24, 16, 3, padding=1, groups=8), [2, 24, 5, 4]),
        "1-D": case(nn.Conv1d(10, 21, 5, 2, 4, 2), [2, 10, 33]),
        "transposed": case(nn.ConvTranspose2d(8, 9, 3, 2, 1, 1), [2, 8, 4, 5]),
        "transposed, depthwise and cut": case(nn.ConvTranspose1d(2, 2, 2, padding=4, groups=2), [2, 2, 24]),
        "no batch": case(nn.Conv2d(8, 9, 2), [8, 4, 5]),
        "Winograd's, of whole tiles": case(nn.Conv2d(16, 32, 3, padding=1), [2, 16, 8, 12]),
        "Winograd's, of cut tiles": case(nn.Conv2d(11, 21, 3, padding=(0, 2)), [3, 11, 13, 9]),
        "Winograd's, of small tiles": case(nn.Conv2d(9, 10, 3, padding=1, bias=False), [5, 9, 2, 2]),
        "Winograd's, with shared tiles": case(nn.Conv2d(50, 70, 3, padding=1), [1, 50, 7, 7]),
    }


def sliding_windows():
    def depthwise(channels, *geometry):
        return nn.Conv2d(channels, channels, *geometry, groups=channels)

    return {
        **{
            f"depthwise {size} by {step}": case(depthwise(19, size, step, size // 2), [2, 19, 9, 17])
            for size, step in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (4, 3))
        },
        "dilated": case(depthwise(70, 3, 1, 2, 2), [1, 70, 6, 7]),
        "several bands": case(depthwise(16, 3, 1, 1), [1, 16, 40, 90]),
        "two for each channel": case(nn.Conv2d(5, 10, 3, groups=5), [2, 5, 6, 6]),
        "1-D": case(nn.Conv1d(12, 12, 31, padding=15, groups=12), [2, 12, 20]),
        "maximum": case(nn.MaxPool2d(3, 2, 1), [2, 19, 9, 16]),
        "maximum, rounded up": case(nn.MaxPool2d((2, 3), 2, dilation=(2, 1), ceil_mode=True), [1, 5, 8, 8]),
        "maximum of negatives": case(nn.MaxPool1d(3, 1, 1), -1 - torch.rand(2, 3, 9)),
        "average": case(nn.AvgPool2d(3, 2, 1, ceil_mode=True), [2, 9, 8, 7]),
        "average without padding": case(nn.AvgPool2d(3, 1, 1, count_include_pad=False), [1, 17, 4, 5]),
        "adaptive": case(nn.AdaptiveAvgPool2d((2, 3)), [2, 4, 6, 6]),
    }


def planar_convs():
    def transposed(*geometry, **keywords):
        return case(nn.ConvTranspose2d(*geometry, **keywords), [2, geometry[0], 7, 19])

    return {
        **{f"{n} columns": case(nn.Conv2d(3, n, (2, 3)), [2, 3, 9, 23]) for n in (1, 2, 3, 8, 21)},
        "padded": case(nn.Conv2d(2, 5, (3, 5), padding=(1, 4), bias=False), [1, 2, 6, 33]),
        "strided and dilated": case(nn.Conv2d(3, 9, (3, 2), (2, 3), (1, 3), (1, 2)), [3, 3, 8, 40]),
        "windows in the padding": case(nn.Conv2d(2, 5, 2, 1, 3), [1, 2, 1, 2]),
        "a line of several runs": case(nn.Conv1d(2, 3, 5, dilation=2), [2, 2, 1000]),
        "several sums of taps": case(nn.Conv2d(100, 3, 4), [1, 100, 6, 20]),
        "groups": case(nn.Conv2d(6, 9, 3, padding=1, groups=3), [2, 6, 5, 4]),
        "depthwise": case(nn.Conv2d(3, 3, 3, groups=3), [2, 3, 11, 37]),
        "a volume": case(nn.Conv3d(2, 4, 3, (2, 1, 2), (2, 0, 1)), [2, 2, 5, 6, 18]),
        "a slice": case(lambda m, x: m.conv(x[:, 1:, 2:, :-1]), [2, 4, 8, 20], conv=nn.Conv2d(3, 4, 2)),
        "transposed": transposed(3, 5, 3),
        "transposed, in two places": transposed(4, 9, 3, 2, 1, 1),
        "transposed, with places that no tap reaches": transposed(2, 4, 3, 2, 3, dilation=2),
        "transposed, in five places": transposed(4, 6, (2, 3), (3, 5), groups=2),
        "a transposed volume": case(nn.ConvTranspose3d(3, 4, 3, 2, 1), [2, 3, 3, 4, 9]),
    }


def poolings():
    return {
        "pairs": case(nn.MaxPool2d(2), [2, 3, 7, 71]),
        "pairs of a volume": case(nn.AvgPool3d(2), [2, 3, 4, 5, 16]),
        "pairs, rounded up": case(nn.MaxPool1d(2, ceil_mode=True), [2, 3, 33]),
        "overlapping": case(nn.MaxPool2d(3, 2, 1), [2, 3, 9, 40]),
        "negatives": case(nn.MaxPool1d(3, 1, 1), -1 - torch.rand(2, 3, 19)),
        "dilated": case(nn.MaxPool3d(2, (1, 2, 3), 1, 3, ceil_mode=True), [1, 2, 5, 8, 21]),
        "a long stride": case(nn.AvgPool2d(5, 7, 2, count_include_pad=False), [1, 2, 9, 60]),
        "a line of several pieces": case(nn.AvgPool1d(9, 2, 4), [1, 2, 5000]),
        "a channels-last volume": case(
            lambda m, x: F.max_pool3d(x.movedim(-1, 1), 3, 2, 1), [2, 5, 4, 6, 19]
        ),
    }


def attend(queries, keys, depth=8, value_depth=None, heads=(2, 2), mask=None, **keywords):
    def forward(m, q, k, v, mask=None):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=heads[0] != heads[1], **keywords)

    shapes = (
        [2, heads[0], queries, depth],
        [2, heads[1], keys, depth],
        [2, heads[1], keys, value_depth or depth],
    )
    return case(forward, *shapes, *([] if mask is None else [mask]))


def with_cache(queries, cached):
    def forward(m, q, k, v, old_k, old_v):
        keys, values = torch.cat([old_k, k], 2), torch.cat([old_v, v], 2)
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    return case(forward, [1, 4, queries, 12], *[[1, 2, queries, 12]] * 2, *[[1, 2, cached, 12]] * 2)


def attentions():
    one_row_masked = (torch.rand(9, 11) > 0.4) & (torch.arange(9) != 3)[:, None]
    return {
        **{f"{queries} queries": attend(queries, 13, 20, 7) for queries in (1, 2, 5, 17, 40, 65)},
        "long": attend(70, 301, scale=2.0),
        "one query, long and deep": attend(1, 301, 67),
        "causal": attend(210, 210, is_causal=True),
        "causal, with more keys": attend(2, 9, is_causal=True),
        "a window of 77 keys": attend(
            299, 310, heads=(6, 2), mask=torch.ones(299, 310).tril(11).triu(-65) > 0
        ),
        "grouped heads": attend(7, 10, heads=(6, 2)),
        "a row that is all masked": attend(9, 11, mask=one_row_masked),
        "padded keys": attend(18, 200, mask=torch.arange(200) >= torch.tensor([0, 150]).view(2, 1, 1, 1)),
        "added mask": attend(17, 110, mask=[1, 2, 17, 110]),
        "one query, masked": attend(1, 110, mask=[2, 1, 1, 110]),
        "one step with a cache": with_cache(1, 120),
        "many steps with a cache": with_cache(19, 5),
        "three axes": case(lambda m, x: F.scaled_dot_product_attention(x, x, x), [3, 6, 10]),
    }


def recurrent(layer, *shapes):
    def forward(m, x, *states):
        output, last = m.layer(x, states[0] if len(states) == 1 else states or None)
        return [output, *last] if isinstance(last, tuple) else [output, last]

    return case(forward, *shapes, layer=layer)


def recurrences():
    return {
        "one step": recurrent(nn.LSTM(5, 3, bias=False), [1, 1, 5]),
        "no batch": recurrent(nn.LSTM(5, 19), [4, 5]),
        "stacked": recurrent(nn.LSTM(7, 33, 2, batch_first=True, bidirectional=True), [9, 6, 7]),
        "given states": recurrent(nn.LSTM(4, 6, 2, dropout=0.5), [3, 2, 4], [2, 2, 6], [2, 2, 6]),
        "weights beyond the cache": recurrent(nn.LSTM(3, 150), [3, 50, 3]),
        "gru": recurrent(nn.GRU(7, 21, 2, bidirectional=True), [5, 3, 7], [4, 3, 21]),
        "too long to unroll": recurrent(nn.GRU(3, 5, 2, batch_first=True, bidirectional=True), [2, 40, 3]),
        "gru without a bias": recurrent(nn.GRU(2, 1, bias=False, batch_first=True), [1, 8, 2]),
    }


PLANAR_FAMILIES = planar_convs, poolings
# The kernels that each family must reach.
FAMILIES = {
    products: {"product"},
    convs: {"product", "winograd"},
    sliding_windows: {"sliding"},
    planar_convs: {"planar"},
    poolings: {"pooling"},
    attentions: {"attention"},
    recurrences: {"product", "recurrence"},
}
