"""Baselines that are trained through the model. Each is a module that gives its edit, and starts as no edit."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.moments import rms
from ccs_diffusion.core.steers import Delta, LowRank, Units

LASSO = 1e-5  # the weight of either part of LinEAS's sparse group lasso
HEADS = 0.1  # the share of heads that LoFiT keeps
FEWEST_HEADS = 32  # or half of all, if that is less: a tenth of a UNet's heads is too few to carry an edit


class Trainable(nn.Module):
    """Named starting values, and the edit that they stand for."""

    def __init__(self, start: Mapping[str, list[Tensor]], edit: Callable[[dict[str, list[Tensor]]], Move]) -> None:
        super().__init__()
        self.names, self.edit = list(start), edit
        self.values = nn.ModuleList(nn.ParameterList(values) for values in start.values())

    def forward(self) -> Move:
        return self.edit({name: list(values) for name, values in zip(self.names, self.values, strict=True)})  # type: ignore[call-overload]

    def lasso(self) -> Tensor:
        return torch.stack([p.abs().sum() + len(p) ** 0.5 * p.norm() for p in self.parameters()]).sum()


def _size(tokens: Tensor) -> float:
    """Offsets are learnt in this unit, so that one learning rate suits every site."""
    return float(rms(tokens - tokens.mean(0)).median())


def lineas(tokens: Mapping[str, Tensor]) -> Trainable:
    size = {site: _size(h) for site, h in tokens.items()}
    start = {site: [torch.zeros(h.shape[1]), torch.zeros(h.shape[1])] for site, h in tokens.items()}
    return Trainable(start, lambda p: Move(steers={site: Units(a, size[site] * b) for site, (a, b) in p.items()}))


def loreft(tokens: Mapping[str, Tensor], rank: int, generator: torch.Generator) -> Trainable:
    """h + Rᵀ(Wh + b - Rh) with R orthonormal. What is learnt is W - R."""
    size, start = {site: _size(h) for site, h in tokens.items()}, {}
    for site, h in tokens.items():
        R = torch.randn(h.shape[1], min(rank, h.shape[1]), generator=generator) / h.shape[1] ** 0.5
        start[site] = [torch.zeros_like(R), R, torch.zeros(R.shape[1])]

    def edit(p: dict[str, list[Tensor]]) -> Move:
        return Move(steers={s: LowRank(W, torch.linalg.qr(R).Q, size[s] * b) for s, (W, R, b) in p.items()})

    return Trainable(start, edit)


def weights(chosen: Mapping[str, Tensor]) -> Trainable:
    start = {name: [torch.zeros(W.shape)] for name, W in chosen.items()}
    return Trainable(start, lambda p: Move(weights={name: Delta(change) for name, [change] in p.items()}))


def lora(chosen: Mapping[str, Tensor], rank: int, generator: torch.Generator) -> Trainable:
    start = {
        name: [torch.zeros(len(W), rank), torch.randn(rank, W.shape[1], generator=generator) / W.shape[1] ** 0.5]
        for name, W in chosen.items()
    }
    return Trainable(start, lambda p: Move(weights={name: Delta(up, down) for name, (up, down) in p.items()}))


def lofit(
    projections: Mapping[str, tuple[str, Tensor, int]],
    tokens: Mapping[str, Tensor],
    train: Callable[[Trainable], object],
) -> Trainable:
    """`projections` are, by site, the output projection's name and weight, and the number of heads.

    First the heads' outputs are scaled, by training. Those scaled the most then get an offset to learn.
    """
    W = {site: weight.detach().float() for site, (_, weight, _) in projections.items()}
    start = {site: [torch.zeros(w.shape[1])] for site, w in W.items()}
    train(
        scaling := Trainable(
            start, lambda p: Move(weights={projections[s][0]: Delta(W[s] * a) for s, [a] in p.items()})
        )
    )
    norms = {
        s: a.detach().view(projections[s][2], -1).norm(dim=1) for s, a in zip(W, scaling.parameters(), strict=True)
    }
    everyone = torch.cat(list(norms.values()))
    least = everyone.topk(max(round(HEADS * len(everyone)), min(FEWEST_HEADS, len(everyone) // 2), 1)).values[-1]
    write = {
        s: W[s] * (x >= least).repeat_interleave(W[s].shape[1] // len(x)) * _size(tokens[s])
        for s, x in norms.items()
        if x.max() >= least
    }

    def edit(p: dict[str, list[Tensor]]) -> Move:
        return Move(steers={s: Units(v.new_zeros(len(W[s])), write[s] @ v) for s, [v] in p.items()})

    return Trainable({site: [torch.zeros(W[site].shape[1])] for site in write}, edit)
