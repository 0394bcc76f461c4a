"""The main job on real Stable Diffusion and CLIP weights. It takes minutes on a GPU and an hour on a CPU."""

import faulthandler

import pytest
import torch
from huggingface_hub import hf_hub_download

from ccs_diffusion import CCSPipeline, ClipScorer
from ccs_diffusion.batches.plan import plan
from ccs_diffusion.batches.run import draw
from ccs_diffusion.evaluation.clip import DEFAULT
from ccs_diffusion.templates import unseen_pairs

pytestmark = pytest.mark.pretrained

MODEL, SETTINGS = "stabilityai/sd-turbo", {"num_inference_steps": 2, "guidance_scale": 0.0}


@pytest.fixture
def real():
    for repository, file in ((MODEL, "model_index.json"), (DEFAULT, "open_clip_config.json")):
        try:
            hf_hub_download(repository, file)
        except OSError as error:
            pytest.skip(f"{repository} cannot be downloaded here: {type(error).__name__}")
    faulthandler.cancel_dump_traceback_later()  # pytest's limit on one test, which these outlast
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return CCSPipeline.from_pretrained(MODEL).to(device), ClipScorer.from_pretrained(device=device)


@pytest.mark.parametrize(("name", "kind"), [("Van Gogh", "style"), ("dog", "object")])
def test_removal(real, name, kind):
    pipe, scorer = real
    edits = [pipe.fit_concept(name, kind, generation=SETTINGS).remove()]
    prompts, rests = zip(*unseen_pairs(name, kind), strict=True)
    prompts = [*prompts, "a bowl of soup on a checked tablecloth"]
    (*before, other), (*after, other_edited) = (
        [draw(pipe, [x], chosen)[0][0] for x in plan(prompts, SETTINGS, 0)] for chosen in ([], edits)
    )
    shown_before, shown_after = ((scorer.presence(x, name, kind) > 0.5).float().mean() for x in (before, after))
    assert shown_before >= 0.5
    assert shown_after <= shown_before / 3
    assert scorer.fidelity(after, rests).mean() > scorer.fidelity(before, rests).mean() - 2
    assert other_edited == other
