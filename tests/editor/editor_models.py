"""Small models and helpers for the editor's tests."""

import io

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.relu = nn.ReLU()
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        y = self.norm(self.relu(self.conv(x)))
        y += x
        return y


class SmallCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.block = Block()
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.pool(self.block(self.pool(self.stem(x))))
        return self.head(torch.flatten(x, 1))


class Net(nn.Module):
    """A model made of a function and some members."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.run(self, x)


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def images():
    return torch.randn(2, 3, 8, 8)


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def exported(module, *inputs):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs), file)
    file.seek(0)
    return torch.export.load(file).module()


def assert_same(module, reference, *inputs):
    results = []
    for candidate in (module, reference):
        torch.manual_seed(0)
        results.append(candidate(*(value.clone() for value in inputs)))
    torch.testing.assert_close(*results)
