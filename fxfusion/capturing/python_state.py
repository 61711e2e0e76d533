"""The Python state that is built into an unfrozen result, whose model lives on and may change."""

from __future__ import annotations

import operator
import os
import string
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from types import CellType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, fx, nn

from fxfusion.capturing.interface import same_literal
from fxfusion.errors import InputError
from fxfusion.support.module_copies import Copy
from fxfusion.support.object_parts import CONTAINERS, Parts, Variable, is_made_whole, kind_of, parts_of
from fxfusion.support.patching import Patches
from fxfusion.support.reach import ATOMS, Reach, names_in

_TABLES = frozenset({"_parameters", "_buffers", "_modules"})
_NOT_IN_A_CALL = ("__init__", "__setstate__", "extra_repr", "reset_parameters", "_load_from_state_dict")
_OF_TENSORS = ("dtype", "device")
_HEAP_TYPE = 1 << 9  # the flag of a class that was written in Python
# The modes that a layer has results for.
_BUILT_IN: WeakKeyDictionary[nn.Module, set[bool]] = WeakKeyDictionary()
_MODE = operator.attrgetter("training")
Question = tuple[str, Callable[[], Any]]  # what it is about, and how to ask it again


def class_words(modules: Iterable[nn.Module]) -> set[str]:
    """The names that the methods of these modules use, other than those that every module has."""
    classes = {base for module in modules for base in type(module).__mro__} - {*fx.GraphModule.__mro__}
    methods = (held for cls in classes for name, held in vars(cls).items() if name not in _NOT_IN_A_CALL)
    return {
        word for method in methods if hasattr(method, "__code__") for word in names_in(method.__code__)[1]
    }


class Namesakes:
    """Nearly all code names ``dtype`` and ``device``, so the name does not show that a configuration's is read.

    Saving a Hugging Face model sets its ``dtype``. While ``listening``, the reads of such attributes are noted.
    """

    def __init__(self, copy: Copy[nn.Module] | None) -> None:
        objects = (copy.reach.objects[key] for key in copy.reach.parts) if copy else ()
        self._unread = {
            (id(copy.twin(item)), name): item
            for item in objects
            if copy and type(item).__flags__ & _HEAP_TYPE and not isinstance(item, (nn.Module, Tensor))
            for name in _OF_TENSORS
            if name in getattr(item, "__dict__", ())
        }
        classes = {type(item) for item in self._unread.values()}
        self.listening = Patches(
            {(cls, "__getattribute__"): self._noting(cls.__getattribute__) for cls in classes}
        )

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(item: Any, name: str) -> Any:
            self._unread.pop((id(item), name), None)
            return original(item, name)

        return read

    def unread(self) -> set[tuple[int, str]]:
        return {(id(item), name) for (_, name), item in self._unread.items()}


def _is_named(words: Collection[str], name: Any) -> bool:
    """Code may also number its attributes, as in ``getattr(self, f"scale{level}")``."""
    return name in words or ("getattr" in words and str(name).rstrip(string.digits) in words)


class _Read(Reach):
    """Follows only the attributes that the traced code names and does not itself write."""

    def __init__(
        self, model: nn.Module, words: Collection[str], written: Collection[tuple[int, Any]]
    ) -> None:
        self.named, self._written = {*words, *_TABLES, "cell_contents", "forward"}, written
        super().__init__(model, through_code=True)

    def _parts_of(self, item: Any) -> Parts:
        attributes, items = parts_of(item)
        # A Variable is made anew each time, so it goes by its scope.
        owner = id(item.scope) if type(item) is Variable else id(item)
        read = {
            k: v
            for k, v in attributes.items()
            if _is_named(self.named, k) and (owner, k) not in self._written
        }
        return Parts(read, [] if (owner, None) in self._written else items)


class PythonState:
    """``check`` runs before each call, so its common case is a few loops in C."""

    def __init__(
        self,
        model: nn.Module,
        words: Collection[str],
        written: Collection[tuple[int, Any]],
        questions: Iterable[Question] = (),
    ) -> None:
        reach = _Read(model, words, written)
        self.has_own_mode = False  # train() or eval() has been called on the result
        names = filter(str.isupper, words) if "environ" in words or "getenv" in words else ()
        variables: list[Question] = [
            (f"The environment variable {name}", partial(os.getenv, name)) for name in names
        ]
        self._answers = [(what, ask, ask()) for what, ask in (*questions, *variables)]
        self._is_read = partial(_is_named, reach.named)
        self._open: list[
            tuple[dict[str, Any], set[str]]
        ] = []  # objects' attributes, and the names that may be there
        layers: dict[int, nn.Module] = {}  # the owner of a method replaces the module that stands for it
        writes = defaultdict(list)
        for owner, name in written:
            writes[owner].append(name)
        self._entries: list[tuple[Any, Any, Any]] = []
        self._others: list[tuple[Any, str, Parts]] = []
        self._sized: list[Any] = []
        for key, parts in reach.parts.items():
            item = reach.objects[key]
            kind = kind_of(type(item))
            if isinstance(item, nn.Module) and "training" in parts.attributes:
                parts = Parts({k: v for k, v in parts.attributes.items() if k != "training"}, parts.items)
                layers[id(item._modules)] = item
                _BUILT_IN.setdefault(item, set()).add(item.training)
            if kind in CONTAINERS and (key, None) not in written:
                self._sized.append(item)
                if issubclass(kind, dict):
                    self._entries += [(item, k, v) for k, v in zip(parts.items[::2], parts.items[1::2])]
                elif parts.items:
                    self._others.append((item, f"a {kind.__name__}", Parts({}, parts.items)))
            if is_made_whole(item):
                continue
            if (
                kind not in (Variable, FunctionType, *CONTAINERS)
                and type(own := getattr(item, "__dict__", None)) is dict
            ):
                self._open.append((own, {*own, *writes[key]}))
            if not parts.attributes:
                continue
            table = (
                item.scope
                if kind is Variable
                else None
                if kind is CellType
                else getattr(item, "__dict__", None)
            )
            if isinstance(table, dict) and parts.attributes.keys() <= table.keys():
                self._entries += [(table, k, v) for k, v in parts.attributes.items()]
            else:
                name = "a variable of a closure" if kind is CellType else ", ".join(parts.attributes)
                self._others.append((item, name, Parts(parts.attributes, [])))
        self._columns = [[entry[column] for entry in self._entries] for column in range(3)]
        self._layers = [*layers.values()]
        self._modes = [*map(_MODE, self._layers)]
        self._tables = [table for table, _ in self._open]
        self._counts = [*map(len, self._tables)]
        self._lengths = [*map(len, self._sized)]
        self._arrays = [(x, x.tobytes()) for x in reach.objects.values() if type(x) is np.ndarray]

    def check(self) -> None:
        if (what := self._change()) is not None:
            raise InputError(
                f"{what} of the model has changed since this module was built, and its graph holds the old value. "
                "Change it back, or optimise the model again. A number that changes belongs in a buffer."
            )

        if (modes := [*map(_MODE, self._layers)]) != self._modes and not self._is_meant(modes):
            raise InputError(
                "The training mode of the model has changed since this module was built, and its graph holds the old "
                "one. Change it back, or optimise the model in this mode too. To keep this module in its mode while "
                "the whole model is switched, call train() or eval() on it."
            )

    def _is_meant(self, modes: list[bool]) -> bool:
        """Whether the caller knows that this result stays as it is while the whole model goes to or from eval mode."""
        if any(modes) and any(self._modes):
            return False
        return self.has_own_mode or all(layer.training in _BUILT_IN[layer] for layer in self._layers)

    def _change(self) -> str | None:
        for what, ask, answer in self._answers:
            if ask() != answer:
                return what
        if (counts := [*map(len, self._tables)]) != self._counts:
            # A new attribute hides the class's, or the default of a getattr.
            for table, known in self._open:
                for name in filter(self._is_read, table.keys() - known):
                    return f"The attribute {name!r}"
            self._counts = counts
        tables, keys, values = self._columns
        if not all(map(operator.is_, map(dict.get, tables, keys), values)):
            for table, key, value in self._entries:
                if not _same(dict.get(table, key), value):
                    return f"The attribute or item {key!r}"
        if [*map(len, self._sized)] != self._lengths:
            return "A list, a dict or a hook"
        for item, name, (attributes, items) in self._others:
            now = parts_of(item)
            if not all(
                map(_same, [*map(now.attributes.get, attributes), *now.items], [*attributes.values(), *items])
            ):
                return name.capitalize()
        return "A NumPy array" if any(x.tobytes() != held for x, held in self._arrays) else None


def _same(now: Any, then: Any) -> bool:
    return now is then or (type(then) in ATOMS and same_literal(now, then))
