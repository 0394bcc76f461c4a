"""Time and memory at real model size: `python -m benchmarks.speed`. Peak host memory is read from Linux's /proc."""

import ctypes
import gc
import math
import os
import re
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import DEVICE, real_size
from ccs_diffusion import CCSPipeline, Concept, Edit
from ccs_diffusion.diffusion import denoiser, steering
from ccs_diffusion.fitting.identity import Identity
from ccs_diffusion.templates import shipped_background

SIZES = {"sd15": 128} if DEVICE.type == "cpu" else {"sd15": 512, "sdxl": 1024, "flux": 1024}
EDIT_CODE = (
    (Identity, "check"), (denoiser.Denoiser, "__init__"), (steering, "_edit"), (steering._Look, "__call__"),
    *((steering.Steering, name) for name in ("__init__", "_prepare", "taps")),
)  # fmt: skip


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def measured(work: Callable[[], Any], host: bool = DEVICE.type == "cpu") -> tuple[Any, float, float]:
    """The result, the seconds, and the peak gigabytes on the host or the accelerator."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5") if host else torch.accelerator.reset_peak_memory_stats()
    start, result = now(), work()
    seconds, status = now() - start, Path("/proc/self/status").read_text()
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) if host else torch.accelerator.max_memory_allocated()
    return result, seconds, peak / 1e9


@contextmanager
def stopwatch() -> Iterator[list[float]]:
    """Times the package's own code in a call. On an accelerator that is the host's time, which launches the work."""
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start, result = time.perf_counter(), function(*args, **kwargs)
            spent.append(time.perf_counter() - start)
            return result

        return wrapper

    with ExitStack() as patches:
        for owner, name in EDIT_CODE:
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def removals(concept: Concept, count: int, threshold: float) -> list[Edit]:
    """Random weights know no concept, so the gates are set shut or open."""
    gate = replace(concept.gate, threshold=threshold)
    return [replace(concept, name=str(i), gate=gate).remove() for i in range(count)]


def pairs(count: int) -> list[tuple[str, str]]:
    return [(f"a dog, {text}", text) for text in shipped_background()[:count]]


def load(name: str, dtype: torch.dtype, device: torch.device) -> CCSPipeline:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    with device:
        pipe = CCSPipeline.from_pipe(getattr(real_size, name)())
    torch.set_default_dtype(torch.float32)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)
    for part in pipe.components.values():
        getattr(part, "eval", int)()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def synchronisations(work: Callable[[], Any]) -> int:
    """How often the host waits for a CUDA device."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def overhead(draw: Callable[..., Any], concept: Concept, rounds: int) -> None:
    """Stock and edited runs take turns. The open gates' repeated call is taken off as a thirtieth of a picture."""
    cases = {"stock": [], "10 shut": removals(concept, 10, math.inf)}
    cases |= {f"{count} open": removals(concept, count, -math.inf) for count in (1, 10)}
    waits, times = {}, {label: [] for label in cases}
    for label, edits in cases.items():
        draw(edits=edits, num_inference_steps=2)
        waits[label] = DEVICE.type == "cuda" and synchronisations(lambda: draw(edits=edits, num_inference_steps=3))
    for _ in range(rounds):
        for label, edits in cases.items():
            with stopwatch() as spent:
                start, _, end = now(), draw(edits=edits), now()
            times[label].append((end - start, sum(spent)))
    stock = [whole for whole, _ in times.pop("stock")]
    for label, runs in times.items():
        code = median(spent for _, spent in runs) / median(stock)
        extra = [whole / plain - 1 - ("open" in label) / 30 for (whole, _), plain in zip(runs, stock, strict=True)]
        print(
            f"{label}: edit code {code:.2%}; whole run {median(extra):+.1%} ({min(extra):+.1%} to {max(extra):+.1%})",
            end="",
        )
        print(f"; {waits[label] - waits['stock']} more synchronisations" * (DEVICE.type == "cuda"), flush=True)


def cost(name: str, size: int, rounds: int) -> None:
    pipe = load(name, torch.float32 if DEVICE.type == "cpu" else torch.bfloat16, DEVICE)
    settings = {"height": size, "width": size, "num_inference_steps": 30}
    pipe("warm up", **settings | {"num_inference_steps": 2})
    _, picture, generating = measured(lambda: pipe("a dog", **settings))
    print(f"\n{name} at {size} px on {DEVICE}: a picture takes {picture:.1f} s and {generating:.2f} GB\n")

    def fit(concept: str, **options: Any) -> Concept:
        return pipe.fit_concept(concept, generation=settings, progress=False, **options)

    rows: list[int] = []
    getattr(pipe, pipe._family.denoiser).register_forward_hook(lambda *x: rows.append(len(x[2][0])))
    for label, word in (("First concept", "dog"), ("Later concept", "horse")):
        rows.clear()
        concept, seconds, peak = measured(lambda: fit(word))
        print(f"{label}: {seconds / picture:.1f} pictures, {peak / generating:.2f} times the memory, {sum(rows)} rows")

    overhead(partial(pipe, "a dog", **settings), concept, rounds)
    rows.clear()
    fit("dog", pairs=pairs(16), background=shipped_background()[-32:])
    print(f"16 pairs and 32 background captions: {sum(rows)} rows", flush=True)


def host_memory(folder: Path) -> None:
    pipe = load("sdxl_sites", torch.bfloat16, torch.device("cpu"))
    options = {"background": shipped_background()[-64:], "generation": {"height": 256, "width": 256}, "progress": False}
    idle = measured(int, host=True)[2]
    for label, count in (("the background and 4", 4), ("32", 32), ("320", 320)):
        concept, _, peak = measured(lambda: pipe.fit_concept("dog", pairs=pairs(count), **options), host=True)
        print(f"SDXL's sites, {label} pairs: {peak - idle:.2f} GB on the host beyond the model", flush=True)
    concept.save(folder / "dog.safetensors")
    print(f"An SDXL concept file: {(folder / 'dog.safetensors').stat().st_size / 1e6:.1f} MB")


def main() -> None:
    arguments = ArgumentParser(description=__doc__)
    arguments.add_argument("parts", nargs="*", choices=("sd15", "sdxl", "flux", "host"), help="default: all that suit")
    arguments.add_argument("--size", type=int, help="of pictures, in pixels")
    arguments.add_argument("--rounds", type=int, default=1 if DEVICE.type == "cpu" else 5, help="of generating")
    args = arguments.parse_args()
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        os.environ["CCS_CACHE_DIR"] = folder
        for part in args.parts or [*SIZES, "host"]:
            host_memory(Path(folder)) if part == "host" else cost(part, args.size or SIZES.get(part, 128), args.rounds)


if __name__ == "__main__":
    main()
