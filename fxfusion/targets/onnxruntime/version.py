"""What the installed ONNX Runtime can be trusted with."""

from __future__ import annotations

from fxfusion.errors import ConfigError

_OLDEST = (1, 22)
# The oldest that was tested to keep its digits beside a large mean. 1.22 takes the variance as E[x^2] - E[x]^2.
_STABLE_LAYER_NORM = (1, 32)


def _installed() -> tuple[int, ...]:
    import onnxruntime

    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def check_version() -> None:
    if _installed() < _OLDEST:
        found, oldest = (".".join(map(str, version)) for version in (_installed(), _OLDEST))
        raise ConfigError(
            f"ONNX Runtime {found} is too old: before {oldest}, masked attention gives wrong answers. "
            f"Run: pip install 'onnxruntime>={oldest}'"
        )


def has_stable_layer_norm() -> bool:
    return _installed() >= _STABLE_LAYER_NORM
