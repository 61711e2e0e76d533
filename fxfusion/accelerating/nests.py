"""Takes arguments and results apart into tensors, numbers and a form, and puts them together again."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fxfusion.errors import CaptureError
from fxfusion.support import object_parts
from fxfusion.support.object_parts import Parts, kind_of, parts_of
from fxfusion.support.torch_internals import FakeTensor

MAX_FORM = 20_000
_TENSORS = frozenset({torch.Tensor, nn.Parameter, FakeTensor})
_CONSTANTS = frozenset(
    {type(None), bool, str, bytes, type(...), torch.dtype, torch.device, torch.memory_format}
)
_NUMBERS = {int: int, float: float, torch.SymInt: int, torch.SymFloat: float}
_RECORDS = (object, dict, collections.OrderedDict, list, SimpleNamespace)
# A form is a flat list, in which each of these is followed by what it needs.
_TENSOR, _CONSTANT, _NUMBER, _SEEN, _TUPLE, _DICT, _LIST, _RECORD, OPAQUE = range(9)


class Unfit(CaptureError):
    """A call must run eagerly. The message says why."""


class WhollyEager(Unfit):
    """The call runs as in the original model. After any other Unfit, the modules inside get their turn."""


class Postponed(WhollyEager):
    """What can be built is built once the call has run."""


class KeepsState(Unfit):
    """The call has an effect that a graph would not. A first call may, to fill a cache or to warn."""


class Nest:
    """An object that is met twice stays one. So does one of ``known``, which another nest has taken."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self.form: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.objects = [*known]
        self._places = {id(item): place for place, item in enumerate(known)} if known else {}

    def take_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """As ``take((args, kwargs))``, in fewer steps."""
        self.form += _TUPLE, tuple, 2, _TUPLE, tuple, len(args)
        for item in args:
            self.take(item)
        self.form += _DICT, (*kwargs,)
        self.objects.append(kwargs)
        for item in kwargs.values():
            self.take(item)

    def take(self, item: Any) -> None:
        cls, form = type(item), self.form
        if cls in _CONSTANTS:
            form += _CONSTANT, item
        elif id(item) in self._places:
            form += _SEEN, self._places[id(item)]
        elif cls in _TENSORS:
            if item.layout is not torch.strided or item.is_nested or item.is_quantized:
                raise Unfit("it takes or gives a tensor that is not dense")
            self._note(item)
            form += _TENSOR, item.dtype, item.device, item.ndim
            self.tensors.append(item)
        elif cls in _NUMBERS:
            form += _NUMBER, _NUMBERS[cls], cls is float and item == 0 and math.copysign(1, item) < 0
            self.numbers.append(item)
        elif cls is tuple:
            self._take_all(item, _TUPLE, cls, len(item))
        elif cls is dict:
            self._note(item)
            self._take_dict(item)
        elif cls is list:
            self._note(item)
            self._take_all(item, _LIST, len(item))
        else:
            self._take_other(item)

    def _note(self, item: Any) -> None:
        self._places[id(item)] = len(self.objects)
        self.objects.append(item)

    def _take_all(self, items: Iterable[Any], *head: Any) -> None:
        self.form += head
        for item in items:
            self.take(item)
            if len(self.form) > MAX_FORM:
                raise Unfit("it takes or gives too many objects")

    def _take_dict(self, item: dict[Any, Any]) -> None:
        keys = tuple(item)
        if not {str, int}.issuperset(map(type, keys)):
            raise Unfit("it takes or gives a dict whose keys are neither strings nor whole numbers")
        self._take_all(item.values(), _DICT, keys)

    def _take_other(self, item: Any) -> None:
        cls = type(item)
        if isinstance(item, (enum.Enum, type)):
            self.form += _CONSTANT, (cls, item)
        elif isinstance(item, tuple) and not getattr(item, "__dict__", None):
            self._take_all(item, _TUPLE, cls, len(item))
        elif kind_of(cls) in _RECORDS and not callable(item) and not hasattr(cls, "__del__"):
            self._note(item)
            parts, count = parts_of(item), len(self.objects)
            self.form += _RECORD, cls, len(parts.items)
            self._take_dict(parts.attributes)
            self._take_all(parts.items)
            is_data = dataclasses.is_dataclass(item) or isinstance(item, (Mapping, SimpleNamespace))
            # Another object may stand for something by being that very one, as a sentinel does.
            if not (is_data or len(self.objects) > count or self.may_copy(item)):
                raise Unfit(f"it takes or gives an object of type {cls.__name__}")
        else:
            raise Unfit(f"it takes or gives an object of type {cls.__name__}")

    def may_copy(self, item: Any) -> bool:
        return False


class Assembly:
    """The inverse of ``Nest.take``. ``opaque`` gives the objects that a subclass of Nest has kept whole."""

    def __init__(
        self,
        form: Iterable[Any],
        tensors: Iterable[Any],
        numbers: Iterable[Any],
        known: Iterable[Any] = (),
        opaque: Iterable[Any] = (),
    ) -> None:
        self._form, self._tensors, self._numbers = iter(form), iter(tensors), iter(numbers)
        self._opaque = iter(opaque)
        self.objects = list(known)

    def make(self) -> Any:
        form = self._form
        kind, detail = next(form), next(form)
        if kind == _CONSTANT:
            return detail[1] if type(detail) is tuple else detail
        if kind == _SEEN:
            return self.objects[detail]
        if kind == _NUMBER:
            next(form)
            return next(self._numbers)
        if kind == _TUPLE:
            items = [self.make() for _ in range(next(form))]
            return detail._make(items) if hasattr(detail, "_make") else detail(items)
        if kind == _TENSOR:
            next(form), next(form)
            return self._noted(next(self._tensors))
        if kind == OPAQUE:
            return self._noted(next(self._opaque))
        if kind == _LIST:
            made = self._noted([])
            made += [self.make() for _ in range(detail)]
        elif kind == _DICT:
            made = self._noted({})
            made.update([(key, self.make()) for key in detail])
        else:
            made = self._noted(kind_of(detail).__new__(detail))
            count, _, names = next(form), next(form), next(form)
            fill(made, Parts({name: self.make() for name in names}, [self.make() for _ in range(count)]))
        return made

    def _noted(self, item: Any) -> Any:
        self.objects.append(item)
        return item


def fill(item: Any, parts: Parts) -> None:
    object_parts.set_attributes(item, parts.attributes)
    object_parts.set_items(item, parts.items)
