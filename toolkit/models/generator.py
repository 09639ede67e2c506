"""Load an exported model to generate with."""

from pathlib import Path
from typing import Any

import transformers

from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.models import adapters
from toolkit.models.loading import loading


def load_generator(name: str) -> tuple[Any, Any]:
    """A causal or encoder-decoder model on the best device, and its tokenizer."""
    with loading("MODEL", name):
        if adapters.holds_adapter(Path(name)):
            model = adapters.load_merged(Path(name))
        else:
            known = transformers.AutoConfig.from_pretrained(name)
            if any("Classification" in kind for kind in known.architectures or ()):
                raise UsageError(f"{name} is a classifier, which generates no text. Use transformers.pipeline for it.")
            auto = transformers.AutoModelForSeq2SeqLM if known.is_encoder_decoder else transformers.AutoModelForCausalLM
            model = auto.from_pretrained(name)
        return model.to(join().device), transformers.AutoTokenizer.from_pretrained(name)
