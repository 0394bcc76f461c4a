"""Takes a language model's background: passages, their sentences, and what it writes after openings and in chats."""

import hashlib
import re
from collections.abc import Sequence
from functools import partial

import torch
from jinja2 import TemplateError
from tqdm.auto import tqdm

from ccs_diffusion.core.background import BackgroundFitter
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.fitting.capture import Pass
from ccs_diffusion.fitting.survey import REVISION, Survey, remembered
from ccs_diffusion.language.capture import TextCapture
from ccs_diffusion.language.decoder import Decoder
from ccs_diffusion.language.leaning import fisher
from ccs_diffusion.language.tokens import Tokens, encode

TOKENS = 2**15  # about how many a site's moments come from
OPENING, WRITTEN = 5, 24  # tokens. Without the model's own writing, a gate takes much of it for the concept
CONTINUED = 256  # the most passages that are continued
CHATS, MESSAGE = 32, 100  # and a message's most characters. Without chats, a template's own words open a gate
ONE_DATE = "{% macro strftime_now(format) %}1 January 2025{% endmacro %}"  # so that a fit is the same on any day
SENTENCES, BEGINNING, WEIGHT = 512, 10, 4  # without many short texts, a gate takes any text's start for a pair


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", text)


def _chats(decoder: Decoder, background: Sequence[str]) -> list[list[int]]:
    """Passages' first sentences as a user's messages, questions first. There are none if no template takes them."""
    firsts = sorted((_sentences(text)[0][:MESSAGE] for text in background), key=lambda x: not x.endswith("?"))
    chats = [[{"role": "user", "content": x}] for x in firsts[:CHATS]]
    try:
        template = ONE_DATE + decoder.tokenizer.get_chat_template()
        rows = [encode(decoder.tokenizer, chat, chat_template=template) for chat in chats]
    except TemplateError, ValueError:
        return []
    return [row for row in rows if len(row) + WRITTEN <= decoder.context]


def _key(capture: TextCapture, background: Sequence[str], seed: int) -> str:
    """A hash of what the model does, and of the token embeddings, which no one passage brings out."""
    calls, decoder = list(capture.calls(background)), capture.decoder
    rounding = (torch.__version__, torch.get_num_threads())
    texts = [x.lists() for x in calls], _chats(decoder, background)
    digest = hashlib.sha256(repr((REVISION, texts, seed, rounding, decoder.sites)).encode())
    digest.update(decoder.output(calls[0].rows([0])).cpu().numpy().tobytes())
    table = decoder.module.get_input_embeddings().weight
    digest.update(b"" if table.is_meta else table.sum(1).float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _take(capture: TextCapture, background: Sequence[str], key: str) -> Survey:
    sentences = [x for text in background for x in _sentences(text) if len(x.split()) > 2][:SENTENCES]
    chats = _chats(capture.decoder, background)
    rows = len(background) + min(len(background), CONTINUED) + len(sentences) + len(chats)
    fitters = {site: BackgroundFitter(rows) for site in capture.decoder.sites}

    def measure(site: str, seen: Activations, current: Pass, times: int = 1) -> None:
        some = capture.sample(site, seen, current, max(TOKENS // rows, 1))
        fitters[site].update(some.at((slice(None), list(range(some.output.shape[1])) * times)), current.band)

    def go_on(begun: list[list[int]]) -> None:
        written = capture.decoder.continued(begun, WRITTEN, capture.generator)
        capture.show(Tokens.of([a + b for a, b in zip(begun, written, strict=True)], capture.device), (), measure)

    if chats:
        go_on(chats)
    order = torch.randperm(len(background), generator=capture.generator).tolist()
    for i, (current, _) in enumerate(capture.run([background[i] for i in order], measure)):
        if i * len(current.call) < CONTINUED:
            go_on([row[:OPENING] for row in current.call.lists()])
    for call in capture.calls(sentences):
        capture.show(
            Tokens.of([x[:BEGINNING] for x in call.lists()], capture.device), (), partial(measure, times=WEIGHT)
        )
    sites = {site: fitter.result() for site, fitter in fitters.items()}
    return Survey(key, sites, fisher=fisher(capture.decoder, [background[i] for i in order]))


def survey(decoder: Decoder, background: Sequence[str], seed: int, progress: tqdm) -> Survey:
    capture = TextCapture(decoder, seed, progress)
    return remembered(decoder.module, key := _key(capture, background, seed), lambda: _take(capture, background, key))
