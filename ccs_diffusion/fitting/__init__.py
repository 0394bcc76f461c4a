"""Fitting a concept on any model. `diffusion` and `language` each say how theirs is run."""
