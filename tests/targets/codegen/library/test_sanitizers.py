"""The C interface under sanitizers, on seeded wrong calls and damaged weights, and with eight threads."""

import math
import subprocess

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from strict_codegen import as_if_large
from targets.codegen.library.users import CC, STRICT, Caller, on_linux_x86
from targets.codegen.together import kernels_of
from torch import nn
from torch.export import Dim

import fxfusion

pytestmark = on_linux_x86
MEMORY = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def text(batch, length):
    return [torch.randint(50, (batch, length)), torch.rand(batch, length)]


def loops():
    def forward(m, ids, gains):
        x = m.norm(m.embed(ids) * gains[..., None])
        return x.softmax(1), x.mean(1).argmax(-1)

    model = Fn(forward, embed=nn.Embedding(50, 600), norm=nn.LayerNorm(600))
    sizes = {0: Dim("batch"), 1: Dim("length")}
    calls = [text(3, 20), text(1, 1), text(2, 37)]
    return fxfusion.optimize(model, tuple(calls[0]), None, (sizes, sizes)), calls


def kernels():
    def forward(m, ids, gains, image):
        q, k, v = m.linear(m.embed(ids)).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, gains[:, None, None]), m.convs(image)

    convs = nn.Sequential(nn.Conv2d(3, 20, 1), nn.Conv2d(20, 21, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    model = Fn(forward, embed=nn.Embedding(50, 33), linear=nn.Linear(33, 72), convs=convs)
    sizes = {0: Dim("batch"), 1: Dim("length")}
    calls = [
        [*text(batch, length), torch.randn(batch, 3, 12, 13)] for batch, length in ((3, 20), (1, 1), (2, 37))
    ]
    calls[2][2][0, 0, 5, 5] = math.nan  # for the careful way
    with as_if_large():
        module = fxfusion.optimize(model, tuple(calls[0]), None, (sizes, sizes, {0: sizes[0], 3: Dim.AUTO}))
    assert {"product", "attention", "winograd"} <= {*kernels_of(module)}
    return module, calls


def sanitized(module, folder, flags):
    probe = [*CC, *flags, "-xc", "-", "-o", folder / "probe"]
    if subprocess.run(probe, input=b"int main(void) {}", capture_output=True).returncode:
        pytest.skip("the compiler lacks these sanitizers")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXFUSION_CFLAGS", " ".join([*flags, *STRICT, "-Wno-missing-field-initializers", "-O1"]))
        fxfusion.write_library(module, folder / "library")
    return Caller(folder / "library", *flags)


@pytest.mark.parametrize("subject", [loops, kernels])
def test_memory_and_undefined_behaviour(tmp_path, request, subject):
    if subject is kernels:
        request.getfixturevalue("all_builds")
    module, calls = subject()
    caller = sanitized(module, tmp_path, MEMORY)
    caller("threads", *calls)
    caller.assert_gave(*(module(*inputs) for inputs in calls))
    taken, wrong, out_of_range = map(int, caller("wrong calls", *calls).split())
    assert taken > 100 and wrong > 1000 and out_of_range > 10 and taken + wrong + out_of_range == 3000
    messages = caller("damaged weights", calls[1])
    for cause in (
        "truncated",
        "too long",
        "not a weights file",
        "format version",
        "another library",
        "checksum",
    ):
        assert cause in messages


def test_data_races(tmp_path, all_builds):
    module, calls = loops()
    (caller := sanitized(module, tmp_path, ["-fsanitize=thread"]))("threads", *calls)
    caller.assert_gave(*(module(*inputs) for inputs in calls))
