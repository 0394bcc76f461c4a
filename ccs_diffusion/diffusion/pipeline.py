"""The stock pipeline, with `fit_concept` and `edits=`."""

import copy
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from os import PathLike
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image
from torch import Tensor

from ccs_diffusion import demo
from ccs_diffusion.concept import Concept, Edit, listed, some
from ccs_diffusion.core.orthogonalise import Scheme
from ccs_diffusion.diffusion.capture import Capture
from ccs_diffusion.diffusion.denoiser import Denoiser, is_image
from ccs_diffusion.diffusion.diagnosing import Watching
from ccs_diffusion.diffusion.export import Exported, export, require_exportable
from ccs_diffusion.diffusion.families import Family, family_of
from ccs_diffusion.diffusion.fit import PictureFitter
from ccs_diffusion.diffusion.identity import fingerprint, identity
from ccs_diffusion.diffusion.probe import Probe
from ccs_diffusion.diffusion.steering import Steering
from ccs_diffusion.diffusion.steps import ClipReward
from ccs_diffusion.fitting.fit import ORTHOGONALITY
from ccs_diffusion.fitting.interference import interference
from ccs_diffusion.fitting.losses import LossSpec
from ccs_diffusion.fitting.recipe import Recipe
from ccs_diffusion.request import Request, requests
from ccs_diffusion.templates import Kind, Pair

_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()  # by denoiser, which pipelines may share


class CCSPipeline(DiffusionPipeline):
    """A stock diffusers pipeline that also fits concepts, and takes `edits=[...]` when called.

    The output of a call is the stock one, with `gates[picture][edit]` added.
    """

    _stock: Any
    _family: Family

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | PathLike[str], **kwargs: Any) -> CCSPipeline:
        """Load a hub id, a folder or "demo". Keywords go to diffusers; only safetensors are read by default."""
        if pretrained_model_name_or_path == "demo":
            return cls.from_pipe(demo.pipeline(**kwargs))
        name = str(pretrained_model_name_or_path)
        family_of(DiffusionPipeline.load_config(name, **kwargs)["_class_name"])  # before gigabytes are downloaded
        return cls.from_pipe(DiffusionPipeline.from_pretrained(name, **{"use_safetensors": True} | kwargs))

    @classmethod
    def from_single_file(cls, path: str | PathLike[str], pipeline: Any, **kwargs: Any) -> CCSPipeline:
        """Load one safetensors checkpoint into a stock class, such as `diffusers.StableDiffusionXLPipeline`."""
        family_of(getattr(pipeline, "__name__", repr(pipeline)))
        if not str(path).endswith(".safetensors"):
            raise ValueError(f"{path} is not a .safetensors file, and a pickle can run code. Convert it first.")
        if not hasattr(pipeline, "from_single_file"):
            raise ValueError(f"diffusers cannot load {pipeline.__name__} from one file. Use `from_pretrained`.")
        return cls.from_pipe(pipeline.from_single_file(str(path), **kwargs))

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline) -> CCSPipeline:
        """Wrap a loaded pipeline. The two share their models, which are neither copied nor cast."""
        wrapped = copy.copy(pipeline)
        stock: Any = getattr(pipeline, "_stock", type(pipeline))
        wrapped.__class__ = _combined(stock)
        return wrapped

    def fit_concept(
        self,
        name: str,
        kind: Kind = "object",
        *,
        pairs: Iterable[Pair] | None = None,
        background: Iterable[str] | None = None,
        keep: Iterable[str] = (),
        aliases: Iterable[str] = (),
        replace_with: str | None = None,
        generation: Mapping[str, Any] | None = None,
        method: str = "paired",
        source: Iterable[str] | None = None,
        target: Iterable[str] | None = None,
        loss: LossSpec | None = None,
        training: Mapping[str, Any] | None = None,
        rank: int | Literal["auto"] = 8,
        gate: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> Concept:
        """Find a concept in this model. The same arguments give the same concept.

        Args:
            name: The concept in words. With `pairs`, it is only a label.
            kind: "object" or "style": which shipped templates to use.
            pairs: (with, without) captions, in place of the shipped ones.
            background: Generic captions, in place of the shipped ones.
            keep: Neighbours that must survive.
            aliases: Other names for the concept.
            replace_with: What `concept.replace()` puts in the concept's place.
            generation: Keyword arguments of the stock call, as they will be passed when generating.
            method: "paired" is a closed form. "ot" and "adapter" train through the frozen denoiser. The
                baselines are listed in docs/baselines.md.
            source: For "ot", prompts with the concept.
            target: For "ot", prompts without it. They need not match `source`, in content or number.
            loss: "counterfactual", "drift", "transport", "esd", "clip", a function of the step, or {loss: weight}.
            training: Settings of the training loop, such as {"steps": 200, "gradient_checkpointing": True}.
            rank: The subspace's dimension at each site. With "auto", held-out pairs choose it site by site.
            gate: False fits no gate, so every picture is edited.
            seed: Of the noise and of the order of captions.
            progress: Whether to show a progress bar.
        """
        words: dict[str, Any] = {"keep": keep, "aliases": aliases, "source": source, "target": target}
        request = Request.of(name, kind, pairs=pairs, replace_with=replace_with, **words)
        recipe = Recipe.of(method, rank, seed, loss, training, gate, {"clip": ClipReward()})
        with self._probe(generation) as probe:
            return PictureFitter(probe, background, recipe, progress).fit([request])[0]

    def fit_concepts(
        self,
        concepts: Iterable[str | tuple[str, Kind] | Mapping[str, Any]],
        kind: Kind = "object",
        *,
        orthogonalise: Scheme = "joint",
        orthogonality: float = ORTHOGONALITY,
        background: Iterable[str] | None = None,
        keep: Iterable[str] = (),
        generation: Mapping[str, Any] | None = None,
        method: str = "paired",
        loss: LossSpec | None = None,
        training: Mapping[str, Any] | None = None,
        rank: int | Literal["auto"] = 8,
        gate: bool = True,
        seed: int = 0,
        progress: bool = True,
    ) -> list[Concept]:
        """Fit several concepts on one background, each with the others as its neighbours.

        Args:
            concepts: Each is a name, a (name, kind), or a dictionary with "name" and any of "kind", "pairs", "keep",
                "aliases", "replace_with", "source" and "target".
            orthogonalise: "joint" penalises overlap between all subspaces at once. "gram-schmidt" goes in order.
            orthogonality: From 0, which leaves the subspaces as they are, to 1, which makes them strictly orthogonal.

        The other arguments are those of `fit_concept`, and hold for every concept.
        """
        asked, recipe = (
            requests(concepts, kind, keep),
            Recipe.of(method, rank, seed, loss, training, gate, {"clip": ClipReward()}),
        )
        with self._probe(generation) as probe:
            return PictureFitter(probe, background, recipe, progress).fit(asked, orthogonalise, orthogonality)

    def interference(
        self, concepts: Iterable[Concept], *, generation: Mapping[str, Any] | None = None, seed: int = 0
    ) -> Tensor:
        """[i, j]: the share of concept j that removing concept i takes with it, when i's gate is open.

        It is read from the denoiser's predictions for j's captions. `generation` is by default that of the first fit.
        """
        identity(self, self._family).check(concepts := some(concepts))
        with self._probe(concepts[0].settings["generation"] | dict(generation or {})) as probe:
            return interference(Capture(probe, seed), concepts, seed)

    def heat_map(
        self, prompt: str | list[str], edits: Edit | Iterable[Edit], **kwargs: Any
    ) -> tuple[list[Image], Tensor]:
        """The unedited pictures, and where in them the edits would act: [pictures, height, width] in 0..1."""
        if not (edits := listed(edits)):
            raise ValueError("`edits` is empty. Give one, such as `concept.remove()`.")
        if not all(move.maps for e in edits for move in e.moves):
            raise ValueError("A heat map shows an edit inside a subspace, and a baseline has none. Use one of ours.")
        if not any(is_image(site) and e.acts_at(site) for e in edits for site in e.concept.sites):
            raise ValueError("These edits act only on the text, which has no place in a picture. Leave out `blocks`.")
        kwargs |= {"prompt": prompt, "output_type": "pil", "return_dict": True}
        with self._steered(Watching, edits, (), kwargs) as watching:
            images = self._stock.__call__(self, **kwargs).images
        return images, watching.heat(images[0].height, images[0].width)

    def export_lora(
        self, edit: Edit, path: str | PathLike[str], *, generation: Mapping[str, Any] | None = None
    ) -> Exported:
        """Write a removal as a LoRA for `load_lora_weights`, and measure how it differs from the edit."""
        [edit] = listed([edit])
        require_exportable(edit)
        identity(self, self._family).check([edit.concept])
        with self._probe(edit.concept.settings["generation"] | dict(generation or {})) as probe:
            return export(probe, edit, path)

    def fingerprint(self) -> dict[str, Any]:
        """Plain data that differs between pipelines that would draw other pictures, wherever they were loaded from."""
        return fingerprint(self, self._family)

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Without the stock progress bar."""
        before = getattr(self, "_progress_bar_config", {})
        self.set_progress_bar_config(disable=True)
        try:
            yield
        finally:
            self.set_progress_bar_config(**before)

    @contextmanager
    def _probe(self, generation: Mapping[str, Any] | None) -> Iterator[Probe]:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            try:
                yield Probe(self, self._family, generation or {})
            finally:
                self.maybe_free_model_hooks()

    @property
    def _lock(self) -> threading.RLock:
        return _locks.setdefault(getattr(self, self._family.denoiser), threading.RLock())

    def _generate(self, edits: Edit | Iterable[Edit] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "edit" in kwargs:  # the stock call would swallow it, and return unedited pictures
            raise TypeError("`edit` is not an argument. Write `edits=[...]`.")
        if asked := listed(edits):
            with self._steered(Steering, asked, args, kwargs) as steering:
                output = self._stock.__call__(self, *args, **kwargs)
        else:
            with self._lock:
                output = self._stock.__call__(self, *args, **kwargs)
        if not isinstance(output, tuple):
            output.gates = [row[: len(asked)] for row in steering.readings] if asked else [[] for _ in output.images]
        return output

    @contextmanager
    def _steered[S: Steering](
        self, cls: type[S], edits: list[Edit], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[S]:
        with self._lock:
            identity(self, self._family).check([e.concept for e in edits])
            steering = cls(self, Denoiser(self, self._family), edits, self._pictures(args, kwargs))
            with steering.attached():
                yield steering

    def _pictures(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        given = inspect.signature(self._stock.__call__).bind(self, *args, **kwargs).arguments
        prompts = given.get("prompt") if given.get("prompt") is not None else given.get("prompt_embeds", ())
        return (len(prompts) if isinstance(prompts, list | torch.Tensor) else 1) * (
            given.get("num_images_per_prompt") or 1
        )


@cache
def _combined(stock: Any) -> type[CCSPipeline]:
    """A subclass of both. It keeps the stock name, so a saved pipeline loads without this package."""

    @wraps(stock.__call__)
    def __call__(self: CCSPipeline, *args: Any, edits: Iterable[Edit] | None = None, **kwargs: Any) -> Any:
        return self._generate(edits, args, kwargs)

    members = {"__call__": __call__, "_stock": stock, "_family": family_of(stock.__name__)}
    return type(stock.__name__, (CCSPipeline, stock), members)
