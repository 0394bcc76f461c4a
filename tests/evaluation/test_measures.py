import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import binomtest

from ccs_diffusion.evaluation.damage import Pixels, visible_damage
from ccs_diffusion.evaluation.measures import cmmd, rate
from tests.core.test_moments import seeds


@given(st.lists(st.booleans(), min_size=1, max_size=50))
def test_rates_have_scipys_wilson_interval(flags):
    assert rate(flags)[1:3] == pytest.approx(binomtest(sum(flags), len(flags)).proportion_ci(method="wilson"), abs=1e-9)


@given(seeds, st.integers(0, 300))
def test_cmmd_is_its_definition(generator, changed):
    x, y = torch.nn.functional.normalize(torch.randn(2, 300, 5, generator=generator) + torch.eye(2)[:, :1, None], dim=2)
    y[changed:] = x[changed:]
    xx, yy, xy = (np.exp(-cdist(a, b, "sqeuclidean") / 200).mean() for a, b in ((x, x), (y, y), (x, y)))
    estimate = cmmd(x, y)
    assert estimate.value == pytest.approx(1000 * (xx + yy - 2 * xy), abs=1e-4)
    assert estimate.low <= estimate.high


def test_damage_is_judged_against_the_unedited_pictures():
    def pixels(values):
        return Pixels.of(Image.fromarray(np.broadcast_to(values, (200, 200, 3)).clip(0, 255).astype("uint8")))

    ramp, noise = np.arange(200)[:, None] + 20, np.random.default_rng(0).normal(128, 50, (200, 200, 3))
    scene, pictures = pixels(ramp), {"": ramp[::-1], "black": 2, "blank": 128, "noisy": noise, "burnt": 9 * ramp - 900}
    for name, values in pictures.items():
        assert visible_damage(pixels(values), [scene], scene) == name
        assert visible_damage(pixels(values), [scene, pixels(values)], pixels(values)) == ""
    assert [visible_damage(pixels(x), []) for x in pictures.values()] == ["", "black", "", "noisy", ""]

    stripes, soft = pixels(ramp // 20 % 2 * 150 + 50), pixels(ramp)
    assert visible_damage(soft, [stripes], stripes) == "washed out"
    assert visible_damage(soft, [stripes, soft], soft) == ""  # the edges were the concept's
