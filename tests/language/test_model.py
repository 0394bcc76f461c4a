from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from ccs_diffusion import CCSLanguageModel, Concept, overlap
from ccs_diffusion.core.maps import Move
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.token_gate import DECAY, SHUT, WINDOW
from ccs_diffusion.language.capture import TextCapture
from ccs_diffusion.language.fit import TEXT_METHODS
from ccs_diffusion.language.texts import CONCEPTS, openings, shipped, shipped_pairs
from ccs_diffusion.language.tokens import encode
from ccs_diffusion.methods import METHODS
from tests.language import tiny
from tests.language.tiny import BACKGROUND, PAIRS, PROMPTS, logits


@pytest.fixture(scope="module", params=tiny.LAYOUTS)
def each(request):
    lm = tiny.build(request.param)
    return lm, tiny.fit(lm)


@pytest.fixture(scope="module")
def llama():
    lm = tiny.build()
    return lm, tiny.fit(lm)


def test_no_edits_and_strength_0_are_the_stock_model(each):
    lm, concept = each
    inputs = lm.tokenizer(PROMPTS[1], return_tensors="pt")
    stock = lm.model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    with pytest.raises(ZeroDivisionError), lm.editing(concept.add()):
        _ = 1 / 0
    for edits in ((), concept.remove(0), [concept.add(0)]):
        assert torch.equal(logits(lm, PROMPTS[1], edits), torch.stack(stock.logits, dim=1))
    [text] = lm.generate(PROMPTS[1], max_new_tokens=6)
    assert PROMPTS[1] + text == lm.tokenizer.decode(stock.sequences[0], skip_special_tokens=True)


def test_padding_the_cache_and_chats_give_the_same_edit(each):
    lm, concept = each
    edit = concept.remove()
    plain = torch.cat([logits(lm, prompt, edit, use_cache=False) for prompt in PROMPTS])
    assert (plain - logits(lm)).abs().max() > 0.05
    for options in ({}, {"cache_implementation": "static"}):
        torch.testing.assert_close(logits(lm, PROMPTS, edit, **options), plain, atol=1e-3, rtol=0)
    chat = [{"role": "user", "content": PROMPTS[1]}]
    ids = lm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with lm.editing(edit) as model:
        torch.testing.assert_close(logits(lm, [chat, "rain"])[0, 0], model(ids).logits[0, -1], atol=1e-3, rtol=0)
    assert lm.generate(chat, edits=edit, max_new_tokens=3) == lm.generate([chat], edits=edit, max_new_tokens=3)


def test_an_edit_stays_in_its_subspace_and_spares_outsized_and_ungated_tokens(llama):
    lm, concept = llama
    site, seen = concept.sites[0], {}
    w, block = concept.gate.directions[site], lm.decoder.blocks[site]
    h = torch.randn(1, 64, len(w), generator=torch.Generator().manual_seed(0))
    h = h * lm.decoder.limits[site] / 5 / h.norm(dim=2, keepdim=True)
    h[0, 0] = 6 * h[0, (h @ w).argmax()]
    with (
        lm.editing(concept.remove(blocks=site)) as model,
        block.register_forward_hook(lambda *_: h, prepend=True),
        block.register_forward_hook(lambda *x: seen.update(moved=(x[2] - h)[0].detach())),
    ):
        model(torch.zeros(1, 64, dtype=torch.long))
    scores, subspace = h[0] @ w + concept.gate.offsets[site], concept.moves["remove"].maps[site].subspace
    opened = [
        any(x > SHUT for x in accumulate(DECAY**age * scores[t - age] for age in range(min(t, WINDOW))))
        for t in range(64)
    ]
    assert scores[0] > 0
    assert 1 < sum(opened) < 63
    assert seen["moved"].any(1).tolist() == opened
    torch.testing.assert_close(seen["moved"] @ subspace.read @ subspace.write.T, seen["moved"], atol=0.03, rtol=0)


def test_an_edit_at_one_site_does_not_shut_a_gate_at_the_next(llama):
    """With the block between them skipped, the second site sees the same stream but for that edit."""
    lm, concept = llama
    first, second = concept.sites[:2]
    g, w = concept.moves["add"].maps[first], concept.gate.directions[second]
    shutting = replace(g, free=-w[:, None].expand_as(g.write) / w.norm(), offset=torch.ones_like(g.offset))
    other = replace(concept, name="other", moves={"add": Move({first: shutting}), "remove": Move({first: g})})
    ids = torch.tensor([encode(lm.tokenizer, " ".join(text for text, _ in PAIRS[:4]))])

    def edited_tokens(*edits):
        seen, block = [], lm.decoder.blocks[second]
        with (
            lm.editing([concept.remove(blocks=second), *edits]) as model,
            block.register_forward_hook(lambda _, given, __: seen.append(given[0]) or given[0], prepend=True),
            block.register_forward_hook(lambda *x: seen.append(x[2])),
        ):
            model(ids)
        return (seen[0] != seen[1]).any(2).flatten().tolist(), concept.gate(second, seen[0][0]).sum()

    (alone, opened), (both, would_open) = edited_tokens(), edited_tokens(other.add())
    assert would_open < opened / 2
    assert both == alone


def test_twins_are_aligned_and_padding_and_the_first_token_are_never_sampled():
    lm = tiny.build("gpt2")
    capture, site = TextCapture(lm.decoder, 0), lm.decoder.sites[0]
    [(current, ids)] = capture.run(["the lake was very bad", "the lake was good", "bad rain", "rain"], paired=True)
    tagged = torch.stack([ids, torch.arange(ids.shape[1]).expand_as(ids)], dim=2) * 1e-3
    taken = (capture.sample(site, Activations(tagged, tagged, tagged), current, 99, True).output * 1e3).round()
    tokens, positions = taken.unbind(2)
    assert set(positions[0].tolist()) == set(range(3, 17))
    assert (positions[1:] > 0).all()
    assert (positions < current.call.lengths[:, None]).all()
    assert torch.equal(tokens[0, positions[0] >= 5], tokens[1, positions[0] >= 5])


@pytest.mark.parametrize("method", TEXT_METHODS)
def test_every_method_fits_edits_and_survives_its_file(llama, method, tmp_path):
    lm, _ = llama
    training = {"steps": 3, "gradient_checkpointing": method == "adapter"} if METHODS[method].loss else None
    (concept := tiny.fit(lm, method=method, training=training)).save(tmp_path / "bad.safetensors")
    edited = logits(lm, edits=concept.remove())
    assert edited.isfinite().all()
    assert not torch.equal(edited, logits(lm))
    assert torch.equal(edited, logits(lm, edits=Concept.load(tmp_path / "bad.safetensors").remove()))
    assert all(p.requires_grad and p.grad is None for p in lm.model.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_several_concepts_and_their_diagnostics(llama):
    lm, _ = llama
    rain = {"name": "rain", "source": [f"rain by {x}" for x in BACKGROUND[:5]], "target": BACKGROUND[8:15]}
    options = {"background": BACKGROUND, "rank": 2, "progress": False, "method": "ot", "training": {"steps": 1}}
    both = lm.fit_concepts([{"name": "bad", "pairs": PAIRS}, rain], orthogonality=1, **options)
    edits = [concept.remove(gate=False) for concept in both]
    assert torch.equal(logits(lm, edits=edits), logits(lm, edits=edits[::-1]))
    assert not torch.equal(logits(lm, edits=edits), logits(lm, edits=edits[0]))
    assert overlap(both)[0, 1] < 1e-3
    assert lm.interference(both)[0, 0] > 0


def test_a_fit_is_the_same_again_and_leaves_the_random_state_alone(llama):
    lm = tiny.build()
    state = torch.get_rng_state()
    assert tiny.fit(lm).checksum == llama[1].checksum != tiny.fit(lm, seed=1).checksum
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", {"tool_use": tiny.CHAT}])
def test_chats_are_in_the_background_only_where_a_template_takes_them(llama, template):
    lm = tiny.build()
    lm.tokenizer.chat_template = template
    assert tiny.fit(lm).checksum != llama[1].checksum


def test_a_template_that_states_the_date_gives_the_same_fit_on_any_day(llama):
    lm = tiny.build()
    lm.tokenizer.chat_template = "{% if '2025' not in strftime_now('%Y') %}rain {% endif %}" + tiny.CHAT
    assert tiny.fit(lm).checksum == llama[1].checksum


def test_threads_compiling_and_half_precision(llama):
    lm, concept = tiny.build(), llama[1]
    choices = [(), concept.remove(), concept.add()]
    wanted = [logits(lm, edits=edits) for edits in choices]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(lambda e: logits(lm, edits=e), choices * 3), wanted * 3, strict=True))
    lm.model.forward = torch.compile(lm.model.forward, backend="eager")
    with torch.no_grad():
        before = lm.model(ids := torch.tensor([[0, 5, 6]]), use_cache=False).logits
        with lm.editing(concept.add()):
            assert not torch.equal(lm.model(ids, use_cache=False).logits, before)
    half = tiny.build().to(torch.bfloat16)
    assert not torch.equal(logits(half, edits=tiny.fit(half).add()), logits(half))


def test_nested_blocks_are_one_list_and_threads_may_share_a_block(llama):
    lm, concept = llama
    first, second = concept.remove(), replace(concept, name="other").remove(0.5)
    inputs = [torch.tensor([encode(lm.tokenizer, text)]) for text in PROMPTS]
    with lm.editing(first) as model, ThreadPoolExecutor(3) as pool:
        wanted, nested = [model(ids).logits for ids in inputs], logits(lm, edits=second)
        assert all(map(torch.equal, pool.map(lambda ids: model(ids).logits, inputs * 8), wanted * 8, strict=True))
    assert torch.equal(nested, logits(lm, edits=[first, second]))


def test_gradients_inside_a_block_are_the_same_with_checkpointing(llama):
    lm, gradients = tiny.build(), []
    ids = torch.tensor([encode(lm.tokenizer, PROMPTS[1])])
    for switch in (lm.model.activation_checkpointing_disable, lm.model.activation_checkpointing_enable):
        switch()
        with lm.editing(llama[1].remove()) as model:
            loss = model.train()(ids, labels=ids, use_cache=False).loss
            gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight)[0])
    torch.testing.assert_close(*gradients)


def test_stock_arguments_pass_through(llama):
    lm, concept = llama
    texts = lm.generate(PROMPTS, edits=concept.remove(), num_beams=3, num_return_sequences=2, max_new_tokens=4)
    assert len(texts) == 6
    assert all(len(text.split()) <= 4 for text in texts)
    with pytest.raises(ValueError, match="edit"):
        lm.generate(PROMPTS, edit=concept.remove())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": None}, "No pairs are shipped for 'bad'"),
        ({"method": "uce"}, "for diffusion models"),
        ({"pairs": [("xx", "yy")]}, "identical to this model's tokenizer"),
        ({"pairs": [("bad " * 300, "good")]}, "past the limit of 244"),
        ({"background": ["rain"]}, "at least 2 different"),
    ],
)
def test_bad_fits_are_refused(llama, options, message):
    with pytest.raises(ValueError, match=message):
        tiny.fit(llama[0], **options)


def test_bad_calls_are_refused(llama):
    lm, concept = llama
    with pytest.raises(ValueError, match="no noise levels"):
        lm.generate("rain", edits=concept.remove(window=(1, 0.5)))
    with pytest.raises(ValueError, match="another architecture"):
        tiny.build("gpt2").generate("rain", edits=concept.remove())
    with pytest.warns(UserWarning, match="another checkpoint"):
        tiny.build(seed=1).generate("rain", edits=replace(concept).remove(), max_new_tokens=1)
    with pytest.raises(ValueError, match="the model reads 256"):
        lm.generate("rain " * 300)
    with pytest.raises(ValueError, match="Call `generate_batch`"):
        lm.generate(PROMPTS, cache_implementation="paged")
    with pytest.raises(ValueError, match="training mode"):
        tiny.fit(CCSLanguageModel(tiny.build().model.train(), lm.tokenizer))


def test_the_shipped_texts_are_apart():
    fitted = {text for name in CONCEPTS for pair in shipped_pairs(name) for text in pair} | set(shipped("background"))
    assert [len(shipped_pairs(name)) for name in CONCEPTS] == [32] * 3
    assert not fitted & set(shipped("neutral"))
    assert not [x for tone in openings().values() for x in tone if any(text.startswith(x) for text in fitted)]
