"""Continues many prompts into a folder. The same call again writes only what is missing."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm.auto import tqdm

from ccs_diffusion.batches.folder import TEXTS, claim, foreign, require_same
from ccs_diffusion.concept import Edit
from ccs_diffusion.language.model import CCSLanguageModel
from ccs_diffusion.language.tokens import Chat
from ccs_diffusion.storage import checksum


def write_texts(
    lm: CCSLanguageModel,
    prompts: Sequence[str | Chat],
    out: Path,
    edits: Sequence[Edit],
    generation: Mapping[str, Any],
    seed: int,
    batch_size: int,
) -> Path:
    """A line of JSON for each prompt, in order, with its `continuations`."""
    identity = {
        "settings": dict(generation) | {"seed": seed, "batch_size": batch_size},
        "edits": sorted((e.stamped() for e in edits), key=json.dumps),
        "prompts": {"count": len(prompts), "checksum": checksum(list(prompts))},
        "model weights": lm.fingerprint(),
    }
    out.mkdir(parents=True, exist_ok=True)
    manifest, path = out / "batch.json", out / TEXTS
    with FileLock(out / ".lock"):
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        used = lines or foreign(manifest) or (out / "images").exists()
        (require_same if used else claim)(manifest, json.loads(json.dumps(identity)))
        whole = sum(line.endswith(b"\n") for line in lines)
        done = whole if whole >= len(prompts) else whole - whole % max(batch_size, 1)  # a batch shares its seed
        with path.open("ab") as file, tqdm(total=len(prompts), initial=done, unit="prompt") as bar:
            file.truncate(sum(map(len, lines[:done])))
            for texts in lm.batches(prompts[done:], edits, seed + done, batch_size, generation):
                each = len(texts) // len(part := prompts[done : done + batch_size])
                for i, prompt in enumerate(part):
                    record = {"prompt": prompt, "continuations": texts[i * each : (i + 1) * each]}
                    file.write(json.dumps(record).encode() + b"\n")
                file.flush()
                done += len(part)
                bar.update(len(part))
    return path
