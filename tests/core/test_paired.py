"""The default map on planted sites, with the traits that real models have."""

import pytest
import torch

from ccs_diffusion.core.background import BackgroundFitter
from ccs_diffusion.core.maps import BANDS, Stack
from ccs_diffusion.core.paired import fit_paired
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.subspace import Subspace
from ccs_diffusion.core.tokens import twins, unpacked
from ccs_diffusion.core.trees import stacked

D, TOKENS, ROWS = 24, 32, 64


def learn(huge_channels=False, huge_tokens=False, drift=0.0, choose_rank=False):
    """Fit a site where the concept adds a varying amount of one direction. Returns the map and its true error."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.linalg.qr(torch.randn(D, D, generator=generator)).Q
    concept = torch.nn.functional.normalize(torch.randn(D, generator=generator), dim=0)
    scale = torch.ones(D)
    scale[:2] = 4000 if huge_channels else 1
    band = torch.arange(ROWS) // 2 % BANDS

    def site(paired, spoilt=huge_tokens):
        u = torch.randn(ROWS, TOKENS, D, generator=generator)
        u += (drift * band.view(-1, 1, 1) - 0.9 * (u @ concept)[..., None]) * concept
        if paired:
            u[::2] = u[1::2] + 4 * torch.rand(ROWS // 2, TOKENS, 1, generator=generator) * concept
        if spoilt:
            u[:8, 5] = 3000 * torch.randn(8, D, generator=generator)
        return Activations(u, u * scale, u @ projection * scale)

    def sample(seen):
        tokens = twins(seen.at(slice(0, None, 2)), seen.at(slice(1, None, 2)), band[::2], TOKENS)
        return stacked([unpacked([tokens], "cpu")], "cpu")

    fitter = BackgroundFitter(ROWS)
    fitter.update(site(False), band)
    background, fitted = stacked([fitter.result()], "cpu"), sample(site(True))
    subspace = Subspace.fit(background.output, fitted.delta, 2)
    [(g, explained, _)] = fit_paired(fitted, sample(site(True, spoilt=False)), background, subspace, choose_rank)

    seen = site(True, spoilt=False)
    edited = Stack.of([(0, g)])(seen, band, torch.ones(ROWS, 1))
    left, before = ((x[::2] - seen.output[1::2]) / scale for x in (edited, seen.output))
    return g, explained, float(left.square().sum() / before.square().sum())


@pytest.mark.parametrize("trait", [{}, {"huge_channels": True}, {"huge_tokens": True}, {"drift": 3.0}], ids=str)
def test_tokens_move_to_their_twins(trait):
    _, explained, error = learn(**trait)
    assert error < 0.03
    assert explained > 0.85


def test_offsets_per_band_are_kept_only_where_they_help():
    assert learn(drift=3.0)[0].offset.std(0).max() > 0.1
    assert learn(drift=0.0)[0].offset.std(0).max() == 0


def test_huge_tokens_would_ruin_an_unclipped_fit(monkeypatch):
    monkeypatch.setattr("ccs_diffusion.core.moments.OUTLIER", 1e9)
    assert learn(huge_tokens=True)[2] > 0.5


def test_held_out_tokens_choose_the_planted_rank():
    g, _, error = learn(choose_rank=True)
    assert g.write.shape[1] == 1
    assert error < 0.1
