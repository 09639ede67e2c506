"""transformers reads a padding mask back from the device, to see whether attention can do without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask


@contextmanager
def unread_masks() -> Iterator[None]:
    """Around a forward pass: several rows nearly always have padding, so their mask is used as it is.

    A single row has none as a rule, and there the wait buys the flash kernel.
    """
    if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_mask:
        yield
        return
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = _mask
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]


def _mask(*args: Any, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
    if attention_mask is not None and len(attention_mask) > 1 and not attention_mask.is_cpu:
        kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(*args, attention_mask=attention_mask, **kwargs)
