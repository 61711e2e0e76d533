"""The models behind the published figures. Each factory gives a model in eval mode and its inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import nn

from fxfusion.benchmarking.models import mmoe

Example = tuple[nn.Module, tuple[torch.Tensor, ...]]
TOKENS = 64


class FirstOutput(nn.Module):
    """Gives a Hugging Face model positional inputs and one tensor as its output, which every peer can take."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs)))[0]


def _images(batch: int) -> tuple[torch.Tensor, ...]:
    return (torch.randn(batch, 3, 224, 224),)


def _from_timm(name: str, batch: int = 1) -> Example:
    return timm.create_model(name, pretrained=True).eval(), _images(batch)


def _from_torchvision(name: str) -> Example:
    """Random weights. The norms' statistics are fitted to random images, so that no activation dies out."""
    model = torchvision.models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model(*_images(4))
    return model.eval(), _images(1)


def from_hub(auto_class: Any, name: str, *inputs: str, **config: Any) -> nn.Module:
    return FirstOutput(auto_class.from_pretrained(name, dtype=torch.float32, **config), *inputs).eval()


def _minilm(batch: int = 1) -> Example:
    model = from_hub(
        transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", "input_ids", "attention_mask"
    )
    mask = torch.ones(batch, TOKENS, dtype=torch.long)
    mask[:, -4:] = 0  # so that no tracer takes the mask for one that can be left out
    return model, (torch.randint(1000, 20000, (batch, TOKENS)), mask)


def _distilgpt2() -> Example:
    model = from_hub(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", "input_ids", use_cache=False)
    return model, (torch.randint(1000, 20000, (1, TOKENS)),)


def _vit() -> Example:
    model = from_hub(
        transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", "pixel_values"
    )
    return model, _images(1)


# The geometric means are over these.
MAIN: dict[str, Callable[[], Example]] = {
    "resnet18": partial(_from_timm, "resnet18.a1_in1k"),
    "resnet50": partial(_from_timm, "resnet50.a1_in1k"),
    "mobilenet_v2": partial(_from_torchvision, "mobilenet_v2"),
    "efficientnet_b0": partial(_from_torchvision, "efficientnet_b0"),
    "minilm": _minilm,
    "distilgpt2": _distilgpt2,
    "vit_base": _vit,
    "mmoe": mmoe,
}
MODELS = MAIN | {
    "resnet18_batch8": partial(_from_timm, "resnet18.a1_in1k", 8),
    "minilm_batch8": partial(_minilm, 8),
}


def load(name: str) -> Example:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return MODELS[name]()
