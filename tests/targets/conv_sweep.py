"""Compares seeded random convs with eager. A kernel may crash, so this is a program, and names each case first.

python tests/targets/conv_sweep.py native onnxruntime --convs 2000 --seed 1
"""

import argparse
import faulthandler
import random
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference

sys.path.insert(0, str(Path(__file__).parent.parent))
from strict_codegen import as_if_large, channels_last, no_needless_rerun

EPILOGUES = {
    "none": lambda y, residual: y,
    "relu": lambda y, residual: y.relu(),
    "relu6": lambda y, residual: F.relu6(y),
    "silu": lambda y, residual: F.silu(y),
    "residual": lambda y, residual: y + residual(),
    "residual and relu": lambda y, residual: (y + residual()).relu(),
}
# Channels in and out, kernel, stride, padding, dilation, groups. These have crashed oneDNN on the given image.
KNOWN = [
    ((4, 8, (3, 1), (3, 2), (2, 1), (1, 3), 2), (3, 1)),
    ((2, 4, (1, 1), (1, 3), (2, 1), (1, 3), 1), (5, 2)),
    ((3, 16, (1, 3, 1), (2, 2, 2), (4, 2, 1), (1, 3, 2), 1), (3, 9, 1)),
]


class Block(nn.Module):
    """A stem hands the conv whatever layout the target prefers."""

    def __init__(self, geometry, epilogue, has_stem, padding_apart=False, transposed=False):
        super().__init__()
        inputs, outputs, kernel, stride, padding, dilation, groups = geometry
        rank = len(kernel)
        layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
        self.widths = [width for width in reversed(padding) for _ in "lr"] if padding_apart else None
        self.stem = getattr(nn, f"Conv{rank}d")(inputs, inputs, 1) if has_stem else nn.Identity()
        own_padding = 0 if padding_apart else padding
        self.conv, self.beside = (
            layer(inputs, outputs, kernel, stride, own_padding, dilation=dilation, groups=groups, bias=bias)
            for bias in (True, False)
        )
        self.epilogue = epilogue
        self.eval()

    def extra_repr(self):
        return f"padding apart: {self.widths}, epilogue: {self.epilogue}"

    def forward(self, x):
        x = self.stem(x)
        x = F.pad(x, self.widths) if self.widths else x
        return EPILOGUES[self.epilogue](self.conv(x), lambda: self.beside(x))


def random_geometry(rng):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 2, 4, 16])
    channels = [groups * rng.choice([1, 1, 2, 3] + [16] * (groups < 4)) for _ in "io"]
    kernel, stride, padding, dilation = (
        tuple(rng.choices(choices, k=rank))
        for choices in ([1, 1, 2, 3, 3, 5], [1, 1, 2, 3], [0, 0, 1, 1, 2, 4], [1, 1, 2, 3])
    )
    if rng.random() < 0.5:  # most convs in use have no window that lies wholly in the padding
        padding = tuple(min(width, gap * (size - 1)) for width, gap, size in zip(padding, dilation, kernel))
    return *channels, kernel, stride, padding, dilation, groups


def random_image(rng, geometry, transposed):
    """Often the smallest that gives a result."""
    sizes = []
    for size, step, width, gap in zip(*geometry[2:6]):
        excess = gap * (size - 1) - 2 * width
        smallest = 1 - excess // step if transposed else 1 + excess
        sizes.append(max(smallest, 1) + rng.choice([0, 0, 1, 2, 5, 12]))
    return torch.randn(rng.choice([1, 2, 3]), geometry[0], *sizes)


def cases(count, seed):
    """Each is a model and its inputs. The first input is the example, and with more the sizes are dynamic."""
    for geometry, image in KNOWN:
        for has_stem, padding_apart in [(False, False), (True, False), (True, True)]:
            yield Block(geometry, "none", has_stem, padding_apart), [torch.randn(2, geometry[0], *image)]
    for index in range(count):
        rng = random.Random(f"{seed} {index}")
        torch.manual_seed(rng.getrandbits(32))
        geometry, transposed = random_geometry(rng), rng.random() < 0.3
        padding_apart = not transposed and rng.random() < 0.2
        model = Block(geometry, rng.choice(list(EPILOGUES)), rng.random() < 0.5, padding_apart, transposed)
        images = [random_image(rng, geometry, transposed) for _ in range(rng.choice([1, 1, 4]))]
        if len(images) > 1:  # large enough for no size of the example or its result to be 1
            images[0] = torch.randn(2, geometry[0], *[24] * len(geometry[2]))
        yield model, images


def outcomes(model, images, target):
    dynamic = {axis: torch.export.Dim.AUTO for axis in range(images[0].ndim) if axis != 1}
    shapes = (dynamic,) if len(images) > 1 else None
    result = fxfusion.PassRunner(target=target).run(model, images[:1], dynamic_shapes=shapes)
    for entry in result.report.values():  # such a region stays in torch, and agrees
        assert not any(".compile " in each.reason for each in entry.rejections), entry.rejections
    for image in images:
        try:
            problem = difference(model(image), result.module(image))
        except fxfusion.InputError:
            if image is images[0]:
                raise
            yield "refused"  # a size that capture ruled out
        else:
            if problem:
                print(f"WRONG on {list(image.shape)}: {problem}", flush=True)
            yield "wrong" if problem else "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--convs", type=int, default=200, help="how many random convs each target gets")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    wrong = 0
    for target in options.targets:
        tally = Counter()
        for index, (model, images) in enumerate(cases(options.convs, options.seed)):
            print(*str(model).split(), "on", *(list(image.shape) for image in images), flush=True)
            with as_if_large(), no_needless_rerun(), channels_last() if index % 2 else nullcontext():
                tally.update(outcomes(model, images, target))
        print(f"{target}: {tally['right']} right, {tally['wrong']} wrong, {tally['refused']} refused")
        wrong += tally["wrong"]
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
