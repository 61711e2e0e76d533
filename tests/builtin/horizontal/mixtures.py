"""A multi-gate mixture of experts, in the ways in which people write one."""

import torch
from torch import nn

# Each way to mix takes a gate [batch, experts], and the experts as its key in MIXINGS says they are joined.
JOINS = {
    "stack 1": lambda outputs: torch.stack(outputs, 1),
    "stack 2": lambda outputs: torch.stack(outputs, 2),
    "stack -1": lambda outputs: torch.stack(outputs, -1),
    "stack 0": torch.stack,
    "cat 1": lambda outputs: torch.cat([each.unsqueeze(1) for each in outputs], 1),
    "cat -1": lambda outputs: torch.cat([each[..., None] for each in outputs], -1),
    "cat and view": lambda outputs: torch.cat(outputs, 1).view(-1, len(outputs), outputs[0].shape[1]),
}
MIXINGS = {
    ("stack 1", "bmm"): lambda g, e: torch.bmm(g.unsqueeze(1), e).squeeze(1),
    ("stack 1", "einsum"): lambda g, e: torch.einsum("be,beo->bo", g, e),
    ("stack 1", "sum"): lambda g, e: (g.unsqueeze(-1) * e).sum(1),
    ("stack 1", "expand"): lambda g, e: (e * g.unsqueeze(2).expand_as(e)).sum(1),
    ("stack 1", "transposed"): lambda g, e: (e.transpose(1, 2) @ g[:, :, None]).squeeze(-1),
    ("stack 2", "bmm"): lambda g, e: torch.bmm(e, g.unsqueeze(2)).squeeze(2),
    ("stack 2", "sum"): lambda g, e: (e * g.unsqueeze(1).repeat(1, e.shape[1], 1)).sum(2),
    ("stack -1", "einsum"): lambda g, e: torch.einsum("...oe,...e->...o", e, g),
    ("stack -1", "sum"): lambda g, e: torch.sum(e * g[:, None, :], -1),
    ("stack 0", "sum"): lambda g, e: (g.t().unsqueeze(-1) * e).sum(0),
    ("cat 1", "bmm"): lambda g, e: (g[:, None] @ e)[:, 0],
    ("cat -1", "einsum"): lambda g, e: torch.einsum("boe,be->bo", e, g),
    ("cat and view", "bmm"): lambda g, e: torch.matmul(g.unsqueeze(1), e).squeeze(1),
}
OUTPUTS = {
    "list": list,
    "tuple": tuple,
    "cat": lambda towers: torch.cat(towers, -1),
    "stack": lambda towers: torch.stack([torch.sigmoid(each.squeeze(1)) for each in towers], 1),
}


class Mixture(nn.Module):
    def __init__(self, way=("stack 1", "bmm"), output="list", sizes=(12, 16, 8, 4), between=nn.ReLU):
        super().__init__()
        given, hidden, mixed, tower = sizes
        self.way, self.output = way, output
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(given, hidden), between(), nn.Linear(hidden, mixed), nn.ReLU())
            for _ in range(8)
        )
        self.gates = nn.ModuleList(nn.Linear(given, 8, bias=False) for _ in range(2))
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(mixed, tower), nn.ReLU(), nn.Linear(tower, 1)) for _ in range(2)
        )
        self.eval()

    def forward(self, x):
        experts = JOINS[self.way[0]]([expert(x) for expert in self.experts])
        mix = MIXINGS[self.way]
        towers = [tower(mix(gate(x).softmax(-1), experts)) for gate, tower in zip(self.gates, self.towers)]
        return OUTPUTS[self.output](towers)
