"""The values and sizes that each sample is called with, besides its own."""

import math

import torch

_BIG = [2**53 + 1, -(2**40) - 3, 2**31 + 5, 10**9 + 7, 2**32, 3, -(2**61) - 1]


def _sprinkled(*specials):
    def change(data, generator):
        chosen = torch.tensor(specials, dtype=data.dtype)[
            torch.randint(len(specials), data.shape, generator=generator)
        ]
        return torch.where(
            torch.rand(data.shape, generator=generator) < max(0.05, 1.5 / len(data)), chosen, data
        )

    return change


def _big(data, generator):
    numbers = _BIG if data.dtype == torch.int64 else [2**24 + 1, -(10**9) - 7, 10**9 + 7]
    return data + torch.tensor(numbers, dtype=data.dtype)[torch.arange(len(data)) % len(numbers)]


FOR_FLOATS = {
    "large": lambda data, _: data * min(1e6, torch.finfo(data.dtype).max ** 0.25),
    "tiny": lambda data, _: data * max(1e-12, torch.finfo(data.dtype).tiny ** 0.5),
    "zero": lambda data, _: torch.zeros_like(data),
    "negative": lambda data, _: -20 - data.abs(),
    "offset": lambda data, _: data + 300,
    "NaN": _sprinkled(math.nan),
    "infinite": _sprinkled(math.inf, -math.inf),
    "all -inf": lambda data, _: torch.full_like(data, -math.inf),
}
FOR_INTEGERS = {"big": _big}
# What becomes of the dynamic sizes, given each one's place among them and its example.
SIZES = {
    "longer": lambda place, size: 2 * size + 1,
    "first axis 1": lambda place, size: size if place else 1,
    "all axes 1": lambda place, size: 1,
}


def value_sets(dtype):
    return (
        FOR_FLOATS if dtype.is_floating_point else FOR_INTEGERS if dtype in (torch.int64, torch.int32) else {}
    )


def copied(tensor, change=torch.clone):
    """The same view of new memory, which ``change`` makes from the old."""
    if tensor.layout != torch.strided or tensor.numel() == 0 or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    # Not as_strided: export takes longer over a view.
    storage = change(memory).untyped_storage()
    return memory.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def with_values(tensors, dtype, name):
    generator, change = torch.Generator().manual_seed(0), value_sets(dtype)[name]
    return [copied(x, lambda data: change(data, generator)) if x.dtype == dtype else x for x in tensors]


def with_sizes(tensors, fakes, name):
    """Repeats or cuts the tensors along the axes that stayed dynamic. None if there is none."""
    sizes = [size.node for fake in fakes for size in fake.shape if not isinstance(size, int)]
    examples = {size.expr: size.hint for size in sizes if size.expr.is_Symbol}
    if not examples:
        return None
    changed = {symbol: SIZES[name](place, size) for place, (symbol, size) in enumerate(examples.items())}
    shapes = [
        [size if isinstance(size, int) else size.node.expr.xreplace(changed) for size in x.shape]
        for x in fakes
    ]
    if any(getattr(size, "free_symbols", None) or size < 0 for shape in shapes for size in shape):
        return None
    return [*map(_resized, tensors, shapes)]


def with_every_size(tensors, name):
    """Likewise, where it is not known which axes stay dynamic. Equal sizes stay equal."""
    places = {size: None for tensor in tensors for size in tensor.shape if size > 1}
    changed = {size: SIZES[name](place, size) for place, size in enumerate(places)}
    return [_resized(tensor, [changed.get(size, size) for size in tensor.shape]) for tensor in tensors]


def _resized(tensor, shape):
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(int(size)) % tensor.shape[axis])
    return tensor
