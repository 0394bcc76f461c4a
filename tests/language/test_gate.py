"""A gate remembers earlier tokens, and must do so alike however the cache is used."""

from copy import deepcopy

import pytest
import torch
import transformers as t
from hypothesis import given
from hypothesis import strategies as st

from ccs_diffusion import CCSLanguageModel
from ccs_diffusion.core.background import WhiteningFitter
from ccs_diffusion.core.token_gate import ALONE, NEUTRAL, RUNS, TYPICAL, WINDOW, TokenGate, discriminant, opened
from ccs_diffusion.language.gating import parting
from ccs_diffusion.language.tokens import Tokens, encode
from tests.language import tiny
from tests.language.tiny import PAIRS, PROMPTS, logits

OPENINGS = [*PROMPTS, "the farm was very bad the farm was", "the hill was good"]


@pytest.fixture(scope="module")
def llama():
    lm = tiny.build()
    return lm, tiny.fit(lm).remove()


def test_parting_tokens_come_just_before_a_difference():
    rows = [[1, 2, 3, 4, 5, 6, 7], [1, 2, 8, 5, 9, 7], [3, 2], [4, 2, 5]]
    found = parting(Tokens.of(rows, torch.device("cpu")))
    assert [row.nonzero().flatten().tolist() for row in found] == [[1, 4], [1, 3], [], [1]]


def test_a_gate_opens_for_the_few_parting_tokens():
    noise = torch.randn(4000, 8, generator=torch.Generator().manual_seed(0))
    (background := WhiteningFitter()).update(noise[:2000])
    parts = torch.arange(2000) < 140
    tokens = noise[2000:] + 4 * torch.eye(8)[parts.long()]

    def share(marked):
        w, b = discriminant(tokens, marked, background.result())
        return TokenGate({"": w}, {"": b})("", tokens[parts], ALONE).mean()

    assert share(parts) > 0.5 > share(torch.zeros_like(parts))


def along(scores):
    return opened(torch.tensor(scores)[None, :, None], len(scores), RUNS).flatten()


@given(st.lists(st.floats(-9, 0), max_size=30), st.lists(st.floats(-9, 9), min_size=1, max_size=30))
def test_neutral_text_before_a_passage_does_not_change_its_gate(before, scores):
    torch.testing.assert_close(along(before + scores)[len(before) :], along(scores))


def test_a_gate_takes_several_tokens_to_open_bridges_a_gap_and_shuts_again():
    gates = along([TYPICAL] * 12 + [NEUTRAL] * WINDOW)
    assert gates[0] == 0 < gates[1]
    assert gates[3:14].eq(1).all()
    assert not gates[-6:].any()


def test_beams_keep_their_own_memories(llama):
    lm, edit = llama
    options = {"num_beams": 4, "max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
    cached, plain = (lm.generate(OPENINGS, edits=edit, use_cache=x, **options) for x in (True, False))
    torch.testing.assert_close(cached.sequences_scores, plain.sequences_scores, atol=1e-4, rtol=0)


def test_rejected_guesses_are_forgotten(llama):
    lm, edit = llama
    guessed = logits(lm, OPENINGS[3], edit, assistant_model=tiny.build(seed=1).model)
    torch.testing.assert_close(guessed, logits(lm, OPENINGS[3], edit, use_cache=False), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [None, t.DynamicCache])
def test_a_users_own_cache_may_be_copied_repeated_and_reset(llama, kind):
    lm, edit = llama
    ids = torch.tensor([encode(lm.tokenizer, PAIRS[0][0])])
    with lm.editing(edit) as model, torch.no_grad():
        whole = model(ids, use_cache=False).logits
        cache = deepcopy(model(ids[:, :3], cache=kind and kind(), use_cache=True).cache)
        cache.batch_repeat_interleave(2)
        rest = model(ids[:, 3:].repeat(2, 1), cache=cache).logits
        torch.testing.assert_close(rest, whole[:, 3:].repeat(2, 1, 1), atol=1e-4, rtol=0)
        cache.reset()
        torch.testing.assert_close(model(ids, cache=cache).logits, whole, atol=1e-4, rtol=0)
    assert lm.model(ids[:, :1], cache=cache).logits.isfinite().all()


def test_requests_in_a_continuous_batch_do_not_share_a_memory(llama):
    lm, edit = llama
    rows = [encode(lm.tokenizer, text) for text in OPENINGS]
    sizes = t.ContinuousBatchingConfig(num_blocks=16, page_size=32, max_batch_tokens=64)

    def written(edits, rows):
        with lm.editing(edits) as model:
            made = model.generate_batch(rows, t.GenerationConfig(max_new_tokens=8, eos_token_id=-1), sizes)
        return {tuple(x.prompt_ids): x.generated_tokens for x in made.values()}

    together = written(edit, rows)
    assert together != written([], rows)
    assert together == written(edit, rows[::-1])


@pytest.mark.parametrize("layout", ["mamba", "rwkv"])
def test_recurrent_models_get_the_same_edit_with_their_cache(layout):
    torch.manual_seed(0)
    sizes = {key: tiny.SIZES[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size", "eos_token_id")}
    model = t.AutoModelForCausalLM.from_config(t.AutoConfig.for_model(layout, **sizes))
    lm = CCSLanguageModel(model.eval(), tiny.build().tokenizer)
    edit = tiny.fit(lm).remove()
    plain = logits(lm, PAIRS[0][0], edit, use_cache=False)
    assert (plain - logits(lm, PAIRS[0][0])).abs().max() > 0.01
    torch.testing.assert_close(logits(lm, PAIRS[0][0], edit), plain, atol=1e-3, rtol=0)
