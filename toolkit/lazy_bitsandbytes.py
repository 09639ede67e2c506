"""peft imports bitsandbytes whenever it is installed, which takes seconds. Until it is imported, no layer is its."""

import sys
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch


def adding_adapters() -> AbstractContextManager[object]:
    """peft asks of each layer whether it is one of bitsandbytes'."""
    if "bitsandbytes" in sys.modules:
        return nullcontext()
    return patch.multiple("peft.tuners.lora.model", is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)
