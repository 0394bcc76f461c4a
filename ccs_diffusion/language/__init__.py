"""Causal language models of transformers, on the same core as pictures."""
