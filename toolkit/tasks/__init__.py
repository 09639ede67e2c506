"""Training objectives."""

from toolkit.tasks.causal_lm import CausalLM, LossConfig

__all__ = ["CausalLM", "LossConfig"]
