"""Takes a diffusion model's background."""

import hashlib
from collections.abc import Sequence

import torch
from tqdm.auto import tqdm

from ccs_diffusion.core.background import BackgroundFitter
from ccs_diffusion.core.sites import Activations
from ccs_diffusion.core.tokens import Packed
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.fitting.capture import Pass
from ccs_diffusion.fitting.survey import REVISION, Survey, remembered

TOKENS = 2**15  # about how many a site's moments come from
TWICE = 128  # the captions that also get a second pass
LOOKED_AT = 384  # the most background captions that the gate learns from


def _key(probe: Probe, background: Sequence[str], placebos: Sequence[str], seed: int) -> str:
    """A hash of what the model does, so other weights, a LoRA, another size or another schedule never share one.

    Every weight acts on any caption, but for the table of token embeddings, which is hashed by its rows' sums.
    """
    tokens = [probe.tokens(caption) for caption in (*background, *placebos)]
    rounding = (torch.__version__, torch.get_num_threads(), probe.batch)
    digest = hashlib.sha256(
        repr((REVISION, background, placebos, tokens, seed, rounding, probe.denoiser.sites)).encode()
    )
    for _, clean in Capture(probe, seed).run(background[:1]):
        digest.update(clean.cpu().numpy().tobytes())
    for name in probe.tokenizers:
        table = getattr(probe.pipe, name.replace("tokenizer", "text_encoder")).get_input_embeddings().weight
        digest.update(b"" if table.is_meta else table.sum(1).float().cpu().numpy().tobytes())
    return digest.hexdigest()


def _take(capture: Capture, background: Sequence[str], placebos: Sequence[str], key: str) -> Survey:
    order = torch.randperm(len(background), generator=capture.generator).tolist()
    captions, rows = [background[i] for i in order], len(order) + min(len(order), TWICE)
    fitters = {site: BackgroundFitter(rows) for site in capture.denoiser.sites}
    looks: dict[str, list[Packed]] = {site: [] for site in capture.gate_sites}

    def measure(site: str, seen: Activations, current: Pass) -> None:
        fitters[site].update(capture.sample(site, seen, current, TOKENS // rows), current.band)

    def look(site: str, seen: Activations, current: Pass) -> None:
        if current.first and site in looks:
            looks[site].append(capture.looks(site, seen, current))

    def both(site: str, seen: Activations, current: Pass) -> None:
        measure(site, seen, current)
        look(site, seen, current)

    firsts = (clean for current, clean in capture.run(captions[:TWICE], both) if current.first)
    spread = torch.cat([(clean[:-1:2] - clean[1::2]).square().flatten(1).mean(1) for clean in firsts]).mean()
    for part, observe in ((captions[TWICE:LOOKED_AT], both), (captions[LOOKED_AT:], measure), (placebos, look)):
        for _ in capture.run(part, observe, passes=1):
            pass
    sites = {site: fitters.pop(site).result() for site in list(fitters)}
    looked_at = [*order[:LOOKED_AT], *range(len(order), len(order) + len(placebos))]
    return Survey(key, sites, looked_at, looks, float(spread))


def survey(probe: Probe, background: Sequence[str], placebos: Sequence[str], seed: int, progress: tqdm) -> Survey:
    key = _key(probe, background, placebos, seed)
    return remembered(
        probe.denoiser.module, key, lambda: _take(Capture(probe, seed, progress), background, placebos, key)
    )
