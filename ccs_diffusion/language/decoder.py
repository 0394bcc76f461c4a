"""A causal language model as the method sees it. Its sites are the residual stream after some of its blocks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ccs_diffusion.core.sites import Activations, Tap
from ccs_diffusion.fitting.identity import Identity
from ccs_diffusion.fitting.network import Network
from ccs_diffusion.language.texts import shipped
from ccs_diffusion.language.tokens import Tokens, encode, padded

SITES, DEPTH = 8, (0.2, 0.85)  # earlier blocks hold little but the word, and later ones little but the next
OUTSIZED = 5  # times the median token's norm. Attention parks on such tokens, and an edit there upsets every other
PREDICTED = 12  # the positions at the end of a row whose predictions are compared
TOP = 50  # the likeliest tokens, which a fit samples among


class Decoder(Network):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.module, self.tokenizer, self.config = model, tokenizer, model.config.get_text_config()
        depth = getattr(self.config, "num_hidden_layers", 0)
        self.body = model.get_decoder()
        stacks = [m for m in self.body.modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
        if not stacks or self.config.is_encoder_decoder or not model.can_generate():
            raise ValueError(
                f"{type(model).__name__} is not a causal language model with one stack of blocks. Give one that "
                "`AutoModelForCausalLM` loads."
            )
        chosen = torch.linspace(*DEPTH, SITES).mul(depth - 1).round().long().unique().tolist()
        self.blocks = {f"blocks.{i}": stacks[0][i] for i in chosen}
        self.sites, self.stack = list(self.blocks), stacks[0]
        self.context: int = getattr(self.config, "max_position_embeddings", None) or 2**31
        self.pad: int = next((x for x in (tokenizer.pad_token_id, tokenizer.eos_token_id) if x is not None), 0)

    @property
    def identity(self) -> Identity:
        shape = {"blocks": len(self.stack), "width": self.config.hidden_size, "vocabulary": self.config.vocab_size}
        name, components = self.module.name_or_path or type(self.module).__name__, {"model": self.module}
        return Identity(name, self.module, components, lambda: {"family": self.config.model_type} | shape)

    @contextmanager
    def hooked(self, hooks: Mapping[str, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        """Compiled code would not see new hooks, so the model runs uncompiled meanwhile."""

        def through(hook: Callable[[Tensor], Tensor], _: Any, __: Any, output: Any) -> Any:
            h = output if isinstance(output, Tensor) else output[0]
            if h.ndim != 3:
                raise ValueError(f"{type(self.module).__name__} has several residual streams, and cannot be edited.")
            with torch.autocast(h.device.type, enabled=False):
                return hook(h) if h is output else (hook(h), *output[1:])

        with ExitStack() as undo:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for site, hook in hooks.items():
                undo.enter_context(self.blocks[site].register_forward_hook(partial(through, hook), prepend=True))
            yield

    @cached_property
    def limits(self) -> dict[str, float]:
        """By site, the largest norm of a token that is neither measured nor edited as an outlier."""
        limits = {}

        def note(site: str, h: Tensor) -> Tensor:
            limits[site] = OUTSIZED * float(h.float().norm(dim=2).median())
            return h

        text = encode(self.tokenizer, shipped("background")[0])[: self.context]
        with self.hooked({site: partial(note, site) for site in self.sites}), torch.no_grad():
            self.run(Tokens.of([text], self.module.device))
        return limits

    def ordinary(self, site: str, h: Tensor) -> Tensor:
        return torch.linalg.vector_norm(h, dim=2, dtype=torch.float32) <= self.limits[site]

    def usable(self, site: str, h: Tensor, call: Tokens) -> Tensor:
        """[rows, length]: the tokens that are not padding, the first one, or outsized."""
        usable = self.ordinary(site, h) & call.mask.bool().to(h.device)
        return usable.index_fill(1, usable.new_zeros(1, dtype=torch.long), False)

    @contextmanager
    def tapped(self, call: Any, taps: Mapping[str, Tap]) -> Iterator[Any]:
        """For fitting, where no gate acts."""

        def hook(site: str, h: Tensor) -> Tensor:
            return taps[site](Activations(h, h, h)).where(self.ordinary(site, h)[..., None], h)

        _ = self.limits
        with self.hooked({site: partial(hook, site) for site in taps}):
            yield call

    def logits(self, call: Tokens, at: tuple[Tensor, Tensor]) -> Tensor:
        """At these rows and positions only: over a large vocabulary they are much of the work and of the memory."""
        head = self.module.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: args[0][tuple(x.to(args[0].device) for x in at)]):
            return self.module(input_ids=call.ids, attention_mask=call.mask, use_cache=False).logits.float()

    def surprise(self, call: Tokens) -> Tensor:
        """The negative log-likelihood of each token that counts, row after row."""
        row, position = call.counted.nonzero().T
        logits = self.logits(call, (row[None], position[None] - 1))[0]
        return F.cross_entropy(logits, call.ids[row, position].to(logits.device), reduction="none")

    def run(self, call: Tokens) -> Tensor:
        first = call.ids.new_zeros(1, 1)
        return self.logits(call, (first, first))

    def output(self, call: Tokens) -> Tensor:
        """The square roots of the next token's probabilities, whose distance is Hellinger's."""
        rows, back = (torch.arange(n, device=call.device) for n in (len(call), PREDICTED))
        positions = (call.lengths[:, None] - 1 - back).clamp(min=0)
        return (self.logits(call, (rows[:, None], positions)).log_softmax(2) / 2).exp()

    def band(self, call: Tokens) -> Tensor:
        return torch.zeros_like(call.start)

    def continued(self, rows: Sequence[Sequence[int]], count: int, generator: torch.Generator) -> list[list[int]]:
        """`count` more tokens for each row. Gumbel noise makes a greedy search sample, from this generator."""

        def sample(_: Tensor, scores: Tensor) -> Tensor:
            top = scores.topk(min(TOP, scores.shape[1]))
            noise = torch.empty(top.values.shape).exponential_(generator=generator).log().to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter(1, top.indices, top.values - noise)

        ids, mask = padded(rows, self.pad, "left", self.module.device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count, "max_length": None, "pad_token_id": self.pad}
        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        made = self.module.generate(ids, attention_mask=mask, logits_processor=[sample], **lengths, **plain)
        return made[:, ids.shape[1] :].tolist()

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        """The stock switch works only in training mode, which would turn dropout on."""
        with ExitStack() as undo:
            for own in map(vars, self.stack):
                undo.callback(own.update, forward=own["forward"]) if "forward" in own else undo.callback(
                    own.pop, "forward"
                )
            for block in self.stack:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            yield
