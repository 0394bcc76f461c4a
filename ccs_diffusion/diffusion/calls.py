"""One call of a denoiser, as data that can be changed and run again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ccs_diffusion.core.sites import Activations, Tap
from ccs_diffusion.core.trees import moved
from ccs_diffusion.diffusion.families import Family, Key

POOLED = "pooled_text"  # the site of a family's pooled text, which has one token
TEXT = ":text"  # an attention module's name is its image stream's site, and with this ending its text stream's
INPUT = f"input{TEXT}"  # in joint attention, the site of the text stream as it enters the denoiser
Z_PATCH, Z_MULTIPLE = 4, 32  # Z-Image's latent positions per token, and what it pads their number to a multiple of


@dataclass(frozen=True)
class Call:
    family: Family
    arguments: dict[Key, Any]
    config: Any  # the denoiser's
    ids: list[list[int]] | None = None  # in a fit on joint attention, the tokens of each row's text stream

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(value for key, value in self.arguments.items() if isinstance(key, int))
        return args, {key: value for key, value in self.arguments.items() if isinstance(key, str)}

    @property
    def given(self) -> Any:
        """The latents in the form that the denoiser takes them."""
        return self.arguments[self.family.latents]

    def __len__(self) -> int:
        return len(self.given)

    @property
    def device(self) -> torch.device:
        return self.given[0].device

    @property
    def latents(self) -> Tensor:
        """As the scheduler has them: without the mask and the masked picture that an inpainting UNet also takes."""
        if isinstance(self.given, list):
            return torch.stack(self.given).squeeze(2)
        return self.given[:, : self.config.out_channels] if self.family.denoiser == "unet" else self.given

    @property
    def _clock(self) -> tuple[float, float]:
        """The time argument at timestep 0, and how much it grows with each timestep."""
        first, last = self.family.time_range
        return first, (last - first) / 1000 * self.config.get("timestep_scale", 1)

    @property
    def time(self) -> Tensor:
        """The scheduler's timestep, for each row."""
        first, rate = self._clock
        t = moved(torch.as_tensor(self.arguments[self.family.time]), self.device)
        return ((t.float() - first) / rate).expand(len(self))

    def at(self, latents: Tensor, time: Tensor) -> Self:
        first, rate = self._clock
        given: Any = latents.to(self.given[0])
        if isinstance(self.given, list):
            given = list(given.unsqueeze(2))
        elif (extra := self.given.shape[1] - given.shape[1]) > 0:  # inpainting, with the whole picture masked
            mask = torch.ones_like(given[:, :1])
            given = torch.cat([given, mask, *[0 * mask] * (extra - 1)], dim=1)
        changed = {self.family.latents: given, self.family.time: first + rate * time}
        return replace(self, arguments=self.arguments | changed)

    def rows(self, index: slice | list[int]) -> Self:
        chosen = range(len(self))[index] if isinstance(index, slice) else index

        def select(key: Key, value: Any) -> Any:
            match value:
                case _ if key in self.family.shared:
                    return value
                case list() if key in self.family.listed:
                    return [value[i] for i in chosen]
                case Tensor() if value.shape[:1] == (len(self),):
                    return value[index]
                case dict():
                    return {name: select(name, item) for name, item in value.items()}
                case list():
                    return [select(key, item) for item in value]
            return value

        arguments = {key: select(key, value) for key, value in self.arguments.items()}
        return replace(self, arguments=arguments, ids=self.ids and [self.ids[i] for i in chosen])

    def prompted(self, pictures: int) -> slice:
        """The rows that carry the prompts, as against those that guidance pushes away from."""
        if len(self) not in (pictures, 2 * pictures):
            raise ValueError(
                f"The denoiser was given {len(self)} rows for {pictures} pictures, so the rows that carry the prompts "
                "are unknown. Use the stock pipeline's guidance."
            )
        return slice(0, pictures) if self.family.guidance == "last" else slice(len(self) - pictures, len(self))

    @property
    def layout(self) -> tuple[int, bool]:
        """Where one stream ends in a block that has both in one sequence, and whether that one is the text."""
        if isinstance(self.given, list):
            return -(-self.given[0][0].numel() // (Z_PATCH * Z_MULTIPLE)) * Z_MULTIPLE, False
        return self.arguments[self.family.text].shape[1], True

    def through(self, taps: Mapping[str, Tap]) -> Self:
        """Pass the sites that are among the arguments through their taps."""

        def visit(value: Any, keys: tuple[Key, ...], tap: Tap) -> Any:
            if keys:
                return value | {keys[0]: visit(value[keys[0]], keys[1:], tap)}
            if isinstance(value, list):
                rows = visit(pad_sequence(value, batch_first=True), (), tap)
                return [row[: len(own)] for row, own in zip(rows, value, strict=True)]
            # A tap may write to the tokens, and the pipeline reuses them at every step.
            tokens = value.reshape(len(value), -1, value.shape[-1]).clone()
            with torch.autocast(value.device.type, enabled=False):
                return tap(Activations(tokens, tokens, tokens)).reshape_as(value)

        arguments = self.arguments
        for site, keys in ((POOLED, self.family.pooled), (INPUT, (self.family.text,))):
            arguments = visit(arguments, keys, taps[site]) if site in taps else arguments
        return replace(self, arguments=arguments)
