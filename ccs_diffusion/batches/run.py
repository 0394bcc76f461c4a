"""Draws a batch's pictures."""

import hashlib
import inspect
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.environment import get_cpu_distributed_information
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from PIL.Image import Image
from tqdm.auto import tqdm

from ccs_diffusion.batches.folder import Folder
from ccs_diffusion.batches.plan import plan
from ccs_diffusion.concept import Concept, Edit, listed
from ccs_diffusion.prompt_files import Prompt

type Record = dict[str, Any]

BATCH_SIZE = 8


@dataclass(frozen=True)
class Batch:
    images: Path  # the folder with the pictures and metadata.jsonl
    total: int
    done: int  # fewer than `total` only while other processes are still at work
    drawn: int  # by this call


def draw(pipe: Any, pictures: Sequence[Record], edits: Sequence[Edit]) -> tuple[list[Image], list[Record]]:
    """Pictures that share their settings, in one call, and their finished records."""
    texts = ("negative_prompt", "prompt_")  # a stock call wants as many of these as it has prompts
    settings = {
        key: [x] * len(pictures) if isinstance(x, str) and key.startswith(texts) else x
        for key, x in pictures[0]["settings"].items()
    }
    generators = [torch.Generator().manual_seed(picture["seed"]) for picture in pictures]
    output = pipe(prompt=[picture["prompt"] for picture in pictures], generator=generators, edits=edits, **settings)
    blocked = getattr(output, "nsfw_content_detected", None) or [False] * len(pictures)
    described = [e.stamped() | {"file": e.concept.path} for e in edits]
    return output.images, [
        picture
        | {"model": str(pipe.name_or_path), "blocked": bool(flag)}
        | {"edits": [e | gate._asdict() for e, gate in zip(described, gates, strict=True)]}
        for picture, gates, flag in zip(pictures, output.gates, blocked, strict=True)
    ]


def redraw(pipe: Any, record: Mapping[str, Any], concepts: Iterable[Concept] = ()) -> Image:
    """One picture again, from its line of metadata.jsonl. Concepts that are not given are read from their files."""
    known, edits = {concept.checksum: concept for concept in concepts}, []
    for e in record["edits"]:
        if e["checksum"] not in known and e["file"]:
            known |= {concept.checksum: concept for concept in Concept.load_all(e["file"])}
        if e["checksum"] not in known:
            raise ValueError(f"The concept {e['concept']!r} of this record is not in its file. Give it in `concepts`.")
        arguments = (e[key] for key in ("action", "strength", "window", "timesteps", "blocks", "gate"))
        edits.append(Edit.of(known[e["checksum"]], *arguments))
    return draw(pipe, [dict(record)], edits)[0][0]


def _identity(pipe: Any, pictures: Sequence[Record], edits: Sequence[Edit], settings: Mapping[str, Any]) -> Record:
    """What a folder's pictures must share. The batch size, the device and the process count are not among it."""
    digest = hashlib.sha256()
    for picture in pictures:
        digest.update(json.dumps(picture, sort_keys=True).encode())
    return {
        "settings": dict(settings),
        "edits": sorted((e.stamped() for e in edits), key=json.dumps),
        "prompts or seeds": {"pictures": len(pictures), "sha256": digest.hexdigest()[:32]},
        "model weights": pipe.fingerprint(),
    }


def require_known(pipe: Any, settings: Iterable[str]) -> None:
    """The stock call swallows keywords that it does not know."""
    if unknown := sorted(set(settings) - set(inspect.signature(pipe.__call__).parameters)):
        raise ValueError(f"{type(pipe).__name__} has no argument `{unknown[0]}`. Check its spelling.")


def run_batch(
    pipe: Any,
    prompts: Iterable[str | Prompt],
    out: str | PathLike[str],
    *,
    edits: Edit | Iterable[Edit] = (),
    generation: Mapping[str, Any] | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    progress: bool | str = True,
    spread: bool = True,
) -> Batch:
    """Draw each prompt into `out/images`. The same call again draws only what is missing.

    Args:
        generation: Arguments of the stock call, as JSON can hold them. They win over a prompt's own.
        seed: Picture i has the seed `seed + i`, unless its prompt brings one.
        batch_size: Pictures per call. It is halved whenever the device runs out of memory.
        progress: Whether to show a progress bar, or its title.
        spread: Under `accelerate launch`, draw only this process's share.
    """
    edits, settings = listed(edits), dict(generation or {})
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"`batch_size` must be a whole number from 1 up, not {batch_size!r}.")
    try:
        json.dumps(settings, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Settings are kept in each picture's record, so JSON must hold them: {error}.") from error
    pictures = plan(prompts, settings, seed)
    require_known(pipe, {key for picture in pictures for key in picture["settings"]})
    folder, names = Folder(Path(out), _identity(pipe, pictures, edits, settings)), [p["file_name"] for p in pictures]

    launch = get_cpu_distributed_information()  # it reads the launcher's variables, whatever the device
    own = pictures[launch.rank :: launch.world_size] if spread else pictures
    done, groups = folder.tidy(names, verify=True), dict[str, list[Record]]()
    for picture in own:
        if picture["file_name"] not in done:
            groups.setdefault(repr(picture["settings"]), []).append(picture)
    todo, title = sum(map(len, groups.values())), progress if isinstance(progress, str) else "Drawing"

    shown = {"desc": title, "unit": "picture", "smoothing": 0.05, "disable": not progress}
    with tqdm(total=len(own), initial=len(own) - todo, **shown) as bar, ThreadPoolExecutor(1) as writer, pipe.quiet():
        written = writer.submit(lambda: None)
        for group in groups.values():
            start, size = 0, batch_size
            while part := group[start : start + size]:
                if (drawn := _within_memory(pipe, part, edits)) is None:
                    size = len(part) // 2
                    clear_device_cache(garbage_collection=True)
                    warnings.warn(f"The device ran out of memory. Going on with batches of {size}.", stacklevel=2)
                    continue
                written.result()
                written, start = writer.submit(folder.add, drawn[0], drawn[1]), start + len(part)
                bar.update(len(part))
        written.result()
    return Batch(folder.images, len(pictures), len(folder.tidy(names, verify=False)), todo)


def _within_memory(pipe: Any, part: Sequence[Record], edits: Sequence[Edit]) -> tuple[list[Image], list[Record]] | None:
    try:
        return draw(pipe, part, edits)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not should_reduce_batch_size(error):
            raise
        if len(part) == 1:
            raise MemoryError(
                "One picture does not fit in the device's memory. Use a smaller size or dtype."
            ) from error
    return None
