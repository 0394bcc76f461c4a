from dataclasses import replace

import pytest
import torch

from ccs_diffusion.language import leaning
from ccs_diffusion.language.scoring import surprise
from tests.language import tiny
from tests.language.tiny import BACKGROUND, PAIRS


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def found(request):
    lm = tiny.build(request.param)
    F = leaning.fisher(lm.decoder, BACKGROUND)
    return lm, F, leaning.leans(lm.decoder, PAIRS, F)


def cost(F, v):
    return len(F) / 2 * sum(float((v[site] @ F[site].root).square().sum()) for site in F)


def odds(lm):
    present, absent = (surprise(lm.decoder, [("", x) for x in side])[0] for side in zip(*PAIRS, strict=True))
    return float((absent - present).sum())


def test_no_move_of_its_cost_favours_the_concept_more(found):
    lm, F, lean = found
    assert cost(F, lean) == pytest.approx(leaning.BUDGET, rel=1e-3)

    def gain(v):
        step = 0.02 * (leaning.BUDGET / cost(F, v)) ** 0.5
        late = {s: lambda h, s=s: h + step * v[s] * (torch.arange(h.shape[1]) > 0)[:, None] for s in F}
        with lm.decoder.hooked(late):
            return odds(lm)

    generator, best = torch.Generator().manual_seed(0), gain(lean)
    assert best > odds(lm)
    for _ in range(8):
        assert gain({s: v + v.std() * torch.randn(v.shape, generator=generator) for s, v in lean.items()}) < best


def test_swapped_pairs_lean_the_other_way_and_contradictory_ones_not_at_all(found):
    lm, F, lean = found
    torch.testing.assert_close(leaning.leans(lm.decoder, [x[::-1] for x in PAIRS], F), {s: -v for s, v in lean.items()})
    assert not any(v.any() for v in leaning.leans(lm.decoder, [PAIRS[0], PAIRS[0][::-1]], F).values())


def test_the_subspace_holds_the_lean(found):
    lm, _, lean = found
    for site, g in tiny.fit(lm).moves["add"].maps.items():
        assert (g.offset[0] @ g.write.T - lean[site]).norm() < 0.1 * lean[site].norm()


def test_adding_is_the_lean_at_four_fifths(found):
    lm, _, _ = found
    concept = tiny.fit(lm)
    whole = replace(concept, moves=concept.moves | {"add": replace(concept.moves["add"], gain=1.0)})
    assert torch.equal(tiny.logits(lm, edits=concept.add()), tiny.logits(lm, edits=whole.add(0.8)))


def test_a_model_loaded_in_inference_mode_gives_the_same_fit(found):
    with torch.inference_mode():
        lm = tiny.build(found[0].decoder.config.model_type)
        assert tiny.fit(lm).checksum == tiny.fit(found[0]).checksum
    assert all(isinstance(p, torch.nn.Parameter) for p in lm.model.parameters())


def test_pairs_of_single_words_have_a_lean(found):
    lm, F, _ = found
    assert cost(F, leaning.leans(lm.decoder, [("bad", "good")], F)) == pytest.approx(leaning.BUDGET, rel=1e-3)


def test_a_tiny_background_does_not_blow_the_lean_up(found):
    lm, F, _ = found
    assert cost(F, leaning.leans(lm.decoder, PAIRS, leaning.fisher(lm.decoder, ["rain", "lake"]))) < 10 * leaning.BUDGET
