"""Causal language models with tiny random weights. They show wiring, not effect."""

import warnings

import torch
import transformers as t
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ccs_diffusion import CCSLanguageModel
from tests.tiny import BACKGROUND, PLACES

PAIRS = [(f"the {place} was very bad", f"the {place} was good") for place in PLACES]
PROMPTS = ["the lake was", "a man by a farm was very bad", "rain"]
WORDS = ["<s>", "<unk>", *sorted({f"▁{word}" for x in (*BACKGROUND, *sum(PAIRS, ()), "user me") for word in x.split()})]
CHAT = "{% for m in messages %}user {{ m.content }} {% endfor %}{% if add_generation_prompt %}me{% endif %}"
SIZES = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2, "max_position_embeddings": 256}
SIZES |= {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": None, "initializer_range": 0.2}
MODERN = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 12}
LAYOUTS = {"gpt2": {}, "llama": MODERN, "qwen3": MODERN, "gemma3_text": MODERN | {"sliding_window": 6}}


def build(layout="llama", seed=0):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if layout in ("llama", "gemma3_text"):
        words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="<s>", chat_template=CHAT)
    torch.manual_seed(seed)
    model = t.AutoModelForCausalLM.from_config(t.AutoConfig.for_model(layout, **SIZES, **LAYOUTS[layout]))
    return CCSLanguageModel(model.eval(), tokenizer)


def fit(lm, name="bad", **options):
    with warnings.catch_warnings(action="ignore"):  # random weights know no concept, and the fit says so
        return lm.fit_concept(name, **{"pairs": PAIRS, "background": BACKGROUND, "progress": False} | options)


def logits(lm, prompts=PROMPTS, edits=(), **options):
    """[prompts, steps, vocabulary] of a greedy continuation."""
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(lm.generate(prompts, edits=edits, **options).logits, dim=1)
