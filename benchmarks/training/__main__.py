"""Train the named models and overwrite their shipped weights: `python -m benchmarks.training unet clip`."""

import json
from argparse import ArgumentParser

from safetensors.torch import save_file

from benchmarks import joint
from benchmarks.training.autoencoder import train_autoencoder
from benchmarks.training.flux import train_flux
from benchmarks.training.scorers import CLIP_CONFIG, train_clip, train_judge
from benchmarks.training.unet import scheduler, train_unet
from benchmarks.world import judge
from ccs_diffusion.demo import FOLDER as DEMO

arguments = ArgumentParser(description=__doc__)
arguments.add_argument("models", nargs="+", choices=("unet", "vae", "judge", "clip", "flux"))
models = arguments.parse_args().models

if "unet" in models:
    train_unet(9_000).half().save_pretrained(DEMO / "unet")
    scheduler().save_pretrained(DEMO / "scheduler")
if "vae" in models:
    train_autoencoder(5_000).half().save_pretrained(DEMO / "vae")
    config = json.loads((DEMO / "vae" / "config.json").read_text())
    del config["block_out_channels"]  # AutoencoderTiny derives it, and warns when it is given
    (DEMO / "vae" / "config.json").write_text(json.dumps(config, indent=2) + "\n")
if "judge" in models:
    save_file(train_judge(2_000).half().state_dict(), judge.WEIGHTS)
if "clip" in models:
    (DEMO / "clip" / "open_clip_config.json").write_text(json.dumps(CLIP_CONFIG, indent=2) + "\n")
    save_file(train_clip(2_500).half().state_dict(), DEMO / "clip" / "open_clip_model.safetensors")
if "flux" in models:
    train_flux(9_000).half().save_pretrained(joint.FOLDER)
