"""Real photographs and sentences, from scikit-image's samples and Python's own documentation.

Each function gives inputs to calibrate on, and others that share no photograph or sentence with those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import skimage.data
import torch
from torchvision.transforms import v2

from benchmarks.texts import paragraphs

Inputs = tuple[torch.Tensor, ...]
Split = tuple[list[Inputs], list[Inputs]]
CALIBRATED, HELD_OUT, TOKENS = 16, 32, 64
PHOTOGRAPHS = (
    ("astronaut", "coffee", "rocket", "camera", "brick", "retina", "grass", "coins"),
    ("chelsea", "stereo_motorcycle", "immunohistochemistry", "hubble_deep_field", "clock", "gravel"),
)


def photographs(mean: Sequence[float], std: Sequence[float]) -> Split:
    """Random crops of 224 x 224 pixels."""
    crop = v2.Compose([v2.ToImage(), v2.RGB(), v2.RandomResizedCrop(224, (0.4, 1.0))])
    scale = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])

    def crops(names: Sequence[str], count: int) -> list[Inputs]:
        images = [getattr(skimage.data, name)() for name in names]
        images = [each[0] if isinstance(each, tuple) else each for each in images]
        return [
            (scale(crop(images[n % len(images)])).as_subclass(torch.Tensor)[None].contiguous(),)
            for n in range(count)
        ]

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return crops(PHOTOGRAPHS[0], CALIBRATED), crops(PHOTOGRAPHS[1], HELD_OUT)


def sentences(tokenizer: Any) -> Split:
    """The ids and the mask of a paragraph's first 64 tokens."""
    tokens = [
        tokenizer(text, max_length=TOKENS, truncation=True, padding="max_length", return_tensors="pt")
        for text in paragraphs()[: CALIBRATED + HELD_OUT]
    ]
    inputs: list[Inputs] = [(each["input_ids"], each["attention_mask"]) for each in tokens]
    return inputs[:CALIBRATED], inputs[CALIBRATED:]
