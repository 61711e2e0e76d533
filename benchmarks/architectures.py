"""Small variants of torchvision, timm and transformers architectures, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

Inputs = dict[str, torch.Tensor]
VOCABULARY = 96
TOKENS = 12


@dataclass(frozen=True)
class Architecture:
    construct: Callable[[], nn.Module]
    inputs: Callable[[int], Inputs]  # by keyword, for a batch size
    fitting_batch: int = 16  # of the inputs to which batch norms are fitted
    floor: float = 0.3  # of their variances, as a share of the mean; it weakens the signal in every layer

    def build(self) -> nn.Module:
        """The model in eval mode, with weights that let no mistake hide behind a zero or a one."""
        torch.manual_seed(0)
        model = self.construct().eval()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                _enliven(name, parameter)
            _fit_batch_norms(model, self.inputs(self.fitting_batch), self.floor)
        return model


def _enliven(name: str, parameter: torch.Tensor) -> None:
    if parameter.squeeze().ndim > 1:
        keeps_size = parameter[0].numel() ** -0.5
        if parameter.std() < keeps_size:
            parameter.normal_(std=keeps_size)
    elif parameter.min() == parameter.max():
        parameter.uniform_(*((-0.2, 0.2) if name.endswith("bias") else (0.5, 1.5)))


def _fit_batch_norms(model: nn.Module, inputs: Inputs, floor: float) -> None:
    """With arbitrary statistics the signal dies out, and any result would agree with the model's."""
    norms: list[Any] = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
    if not norms:
        return
    for norm in norms:
        norm.train().momentum = 1.0
    model(**inputs)
    model.eval()
    for norm in norms:
        # The floor keeps a nearly dead channel from amplifying rounding errors.
        norm.running_var += floor * norm.running_var.mean()


def images(batch: int, size: int = 64, keyword: str = "x") -> Inputs:
    # Each image has a colour cast of its own, which survives global pooling.
    return {keyword: torch.randn(batch, 3, size, size) + torch.randn(batch, 3, 1, 1)}


def text(batch: int, length: int = TOKENS) -> Inputs:
    """Every second sequence is padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)), "attention_mask": mask}


def text_pairs(batch: int, length: int = TOKENS) -> Inputs:
    return text(batch, length) | {"decoder_input_ids": torch.randint(3, VOCABULARY, (batch, length + 1))}


def _torchvision(construct: Callable[[Any], nn.Module], size: int = 64) -> Architecture:
    return Architecture(lambda: construct(import_module("torchvision.models")), partial(images, size=size))


def _timm(name: str, size: int = 64, **options: Any) -> Architecture:
    return Architecture(
        lambda: import_module("timm").create_model(name, num_classes=10, **options),
        partial(images, size=size),
    )


def from_transformers(
    model_type: str, inputs: Callable[[int], Inputs], attention: str = "eager", /, **options: Any
) -> Architecture:
    def construct() -> nn.Module:
        library = import_module("transformers")
        config = library.AutoConfig.for_model(model_type, use_cache=False, **options)
        return library.AutoModel.from_config(config, attn_implementation=attention)

    return Architecture(construct, inputs)


_LAYERS: dict[str, Any] = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS: dict[str, Any] = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _LAYERS | WORDS | {"intermediate_size": 48}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_VISION = _LAYERS | {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
_BART = {
    f"{half}_{option}": value
    for half in ("encoder", "decoder")
    for option, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_pixels = partial(images, size=32, keyword="pixel_values")
_ONE_EACH = [1, 1, 1, 1]
_INVERTED_RESIDUALS = [[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]

ARCHITECTURES = {
    "torchvision/resnet": _torchvision(lambda tv: tv.ResNet(tv.resnet.BasicBlock, _ONE_EACH, 10)),
    "torchvision/resnext": _torchvision(
        lambda tv: tv.ResNet(tv.resnet.Bottleneck, _ONE_EACH, 10, groups=4, width_per_group=4), 32
    ),
    "torchvision/squeezenet": _torchvision(lambda tv: tv.squeezenet1_1(num_classes=10)),
    "torchvision/densenet": _torchvision(lambda tv: tv.DenseNet(8, (2, 2, 2), 16, num_classes=10)),
    "torchvision/mobilenet_v2": _torchvision(lambda tv: tv.MobileNetV2(10, 1.0, _INVERTED_RESIDUALS)),
    "torchvision/mobilenet_v3": _torchvision(lambda tv: tv.mobilenet_v3_small(num_classes=10)),
    "torchvision/shufflenet_v2": _torchvision(lambda tv: tv.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 96], 10)),
    "torchvision/mnasnet": _torchvision(lambda tv: tv.mnasnet0_5(num_classes=10)),
    "torchvision/googlenet": _torchvision(lambda tv: tv.GoogLeNet(10, aux_logits=False, init_weights=False)),
    "torchvision/efficientnet": _torchvision(
        lambda tv: tv.EfficientNet(
            [
                tv.efficientnet.FusedMBConvConfig(2, 3, 1, 16, 16, 1),
                tv.efficientnet.MBConvConfig(4, 5, 2, 16, 24, 2),
            ],
            dropout=0.2,
        )
    ),
    "torchvision/regnet": _torchvision(
        lambda tv: tv.RegNet(tv.regnet.BlockParams.from_init_params(4, 16, 16.0, 2.0, 8, se_ratio=0.25), 10)
    ),
    "torchvision/convnext": _torchvision(
        lambda tv: tv.ConvNeXt([tv.convnext.CNBlockConfig(16, 32, 1), tv.convnext.CNBlockConfig(32, None, 1)])
    ),
    "torchvision/vit": _torchvision(lambda tv: tv.VisionTransformer(64, 16, 2, 4, 32, 48, num_classes=10)),
    "torchvision/swin": _torchvision(lambda tv: tv.SwinTransformer([4, 4], 16, [2, 1], [2, 4], [4, 4])),
    "timm/resnet_d": _timm("resnet10t"),
    "timm/resnet_v2": _timm("resnetv2_50", layers=_ONE_EACH, channels=(32, 64, 96, 128)),
    "timm/se_resnet": _timm("seresnet18", layers=_ONE_EACH),
    "timm/res2net": _timm("res2net50_26w_4s", 32, layers=_ONE_EACH),
    "timm/resnest": _timm("resnest14d", 32),
    "timm/nfnet": _timm("test_nfnet"),
    "timm/byobnet": _timm("test_byobnet"),
    "timm/efficientnet_same_padding": _timm("test_efficientnet", pad_type="same"),
    "timm/efficientnet_group_norm": _timm("test_efficientnet_gn"),
    "timm/mambaout": _timm("test_mambaout"),
    "timm/convnext_v2": _timm("convnextv2_atto", depths=_ONE_EACH),
    "timm/poolformer": Architecture(
        lambda: import_module("timm.models").MetaFormer(depths=_ONE_EACH, dims=(16, 32, 48, 64)), images
    ),
    "timm/mlp_mixer": Architecture(
        lambda: import_module("timm.models").MlpMixer(img_size=64, num_blocks=2, embed_dim=32), images
    ),
    "timm/deit": _timm("deit_tiny_distilled_patch16_224", img_size=64, depth=2),
    "timm/beit": _timm("beit_base_patch16_224", img_size=64, depth=2, embed_dim=48),
    "timm/cait": _timm("cait_xxs24_224", img_size=64, depth=1),
    "timm/xcit": _timm("xcit_nano_12_p16_224", img_size=64, depth=1),
    "timm/swin_v2": _timm(
        "swinv2_tiny_window8_256", img_size=64, embed_dim=24, depths=(2, 1), num_heads=(2, 4)
    ),
    "transformers/bert": from_transformers("bert", text, **_TEXT),
    "transformers/bert_sdpa": from_transformers("bert", text, "sdpa", **_TEXT),
    "transformers/distilbert": from_transformers("distilbert", text, hidden_dim=48, **_LAYERS, **WORDS),
    "transformers/albert": from_transformers("albert", text, embedding_size=16, **_TEXT),
    "transformers/mpnet": from_transformers("mpnet", text, **_TEXT),
    "transformers/gpt2": from_transformers("gpt2", text, **_LAYERS, **WORDS),
    "transformers/gpt_neox": from_transformers("gpt_neox", text, **_TEXT),
    "transformers/gptj": from_transformers("gptj", text, rotary_dim=4, **_LAYERS, **WORDS),
    "transformers/opt": from_transformers("opt", text, ffn_dim=48, **_LAYERS, **WORDS),
    "transformers/bloom": from_transformers("bloom", text, **_LAYERS, **WORDS),
    "transformers/llama": from_transformers("llama", text, **_GROUPED),
    "transformers/qwen3_sdpa": from_transformers("qwen3", text, "sdpa", **_GROUPED),
    "transformers/gemma": from_transformers("gemma", text, **_GROUPED),
    "transformers/t5": from_transformers(
        "t5", text_pairs, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, **WORDS
    ),
    "transformers/bart": from_transformers("bart", text_pairs, d_model=32, **_BART, **WORDS),
    "transformers/vit": from_transformers("vit", _pixels, **_VISION),
    "transformers/clip": from_transformers("clip_vision_model", _pixels, **_VISION),
}
