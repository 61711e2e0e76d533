"""Calls for the forms that are made of several tensors, on awkward values and geometries."""

import torch
import torch.nn.functional as F
from helpers import randomized, weight
from targets.codegen.together import case
from torch import nn

NAN, INF = torch.nan, torch.inf


def transposed_convs():
    return {
        "doubling": case(nn.ConvTranspose2d(9, 5, 4, 2, 1), ["n", 9, 5, 6]),
        "uneven phases": case(nn.ConvTranspose2d(3, 17, 3, 2, 1, output_padding=1), ["n", 3, 4, 5]),
        "stride of one": case(nn.ConvTranspose2d(8, 4, (3, 2), dilation=(2, 1), bias=False), ["n", 8, 4, 5]),
        "unlike axes": case(
            nn.ConvTranspose2d(4, 6, (2, 3), (3, 2), (4, 0), (2, 1), 2, dilation=(2, 3)), ["n", 4, 6, 3]
        ),
        "depthwise": case(nn.ConvTranspose1d(6, 6, 5, 3, 2, groups=6), [6, "n"]),
        "volume": case(nn.ConvTranspose3d(3, 4, 3, 2, 1, 1), ["n", 3, 3, 4, 2]),
    }


def volumes():
    return {
        "conv": case(nn.Conv3d(9, 18, (2, 3, 3), (2, 1, 2), (1, 0, 2), (1, 2, 1)), ["n", 9, 5, 6, 7]),
        "few channels": case(
            lambda m, x: m.conv(x).relu(), [3, "n", 4, 6], conv=nn.Conv3d(3, 5, 3, padding=1)
        ),
        "depthwise": case(nn.Conv3d(6, 12, 2, groups=6), ["n", 6, 3, 3, 4]),
        "maximum": case(nn.MaxPool3d((3, 2, 2), (2, 1, 2), 1, ceil_mode=True), ["n", 5, 6, 4, 5]),
        "average": case(nn.AvgPool3d(3, 2, 1, count_include_pad=False), ["n", 5, 6, 4, 5]),
        "instance norm": case(randomized(nn.InstanceNorm3d(5, affine=True)), ["n", 5, 3, 4, 5]),
    }


def resizing():
    image, grid = ["n", 3, 7, 10], 1.3 * torch.rand(1, 4, 9, 2) - 0.2
    return {
        "adaptive": case(
            lambda m, x: [F.adaptive_avg_pool2d(x, (3, 13)), F.adaptive_max_pool2d(x, (1, 4))], image
        ),
        "nearest": case(lambda m, x: [F.interpolate(x, scale_factor=1.7), F.interpolate(x, (5, 30))], image),
        "any height": case(lambda m, x: F.interpolate(x, (11, 4), mode="bilinear"), [2, 3, "n", 5]),
        **{
            f"{mode} {corners}": case(
                lambda m, x, mode=mode, corners=corners: F.interpolate(x, None, (1.6, 0.45), mode, corners),
                image,
            )
            for mode in ("bilinear", "bicubic")
            for corners in (False, True)
        },
        **{
            f"grid, {edge}": case(
                lambda m, x, grid, edge=edge: F.grid_sample(
                    x, grid * 2 - 1, "bilinear", edge, edge == "border"
                ),
                [1, 3, 7, 10],
                grid,
            )
            for edge in ("zeros", "border")
        },
        "shuffles": case(
            lambda m, x: [F.pixel_shuffle(x + 1, 2), F.pixel_unshuffle(x + 1, 3)], ["n", 8, 6, 3]
        ),
    }


def reductions():
    ties = torch.tensor([[1, 3, 3, -INF], [NAN, 5, NAN, 0], [2, NAN, INF, 2], [-INF] * 4]).repeat(1, 9)
    return {
        "ties and NaNs": case(
            lambda m, x: [x.argmax(1), x.mT.argmin(1), *x.min(1), x.argmax(), x.max(0)[0]], ties
        ),
        "infinite rows": case(lambda m, x: x.logsumexp(1), ties),
        "products": case(lambda m, x: [x.prod(1), x.cumprod(0), x.prod(), x.sign(), x.max()], ["n", 5]),
        "norms": case(lambda m, x: [x.norm(p, 1) for p in (1, 2, 3, INF, -INF)], ["n", 37]),
        "einsum": case(
            lambda m, x, y: [
                torch.einsum("bhij,bjk->kbhi", x, y),
                torch.einsum("bhij,bjk->b", x, y),
                torch.einsum("...ii->...i", x[..., :4]) + 1,
                torch.einsum("bhij,oj", x, m.w),
            ],
            [2, "n", 4, 6],
            [2, 6, 19],
            w=weight(5, 6),
        ),
    }


def losses():
    classes = torch.tensor([3, -100, 0, 6])
    pairs = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.cosine_similarity, F.pairwise_distance
    return {
        "pairs": case(lambda m, x: [loss(x.sin(), x) for loss in pairs], ["n", 7]),
        "shares": case(
            lambda m, x: [
                loss(x, x.cos().relu(), reduction="sum")
                for loss in (F.kl_div, F.binary_cross_entropy_with_logits)
            ],
            ["n", 7],
        ),
        "soft classes": case(lambda m, x: F.cross_entropy(x, x.cos().relu(), reduction="sum"), [4, 7]),
        "classes": case(
            lambda m, x, t: [F.cross_entropy(x, t, m.w), F.nll_loss(x, t)], [4, 7], classes, w=torch.rand(7)
        ),
        "triplets": case(lambda m, x: F.triplet_margin_loss(x, x.sin(), x.cos(), swap=True), ["n", 7]),
    }


FAMILIES = transposed_convs, volumes, resizing, reductions, losses
