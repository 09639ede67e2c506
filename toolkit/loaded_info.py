"""What `load_model` and `load_tokenizer` know of what they load. Preparing data reads it too."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import nn

from toolkit.model_info import ModelInfo, own_info

_ATTRIBUTE = "_toolkit_info"


class Adapters(Protocol):
    """A model's LoRA adapters."""

    export: str
    """merged or adapter."""
    peft_config: Any

    def adapt_tokens(self, model: Any, inputs: np.ndarray, targets: np.ndarray, new_stops: set[int]) -> None:
        """Train the rows of the tokens that the data needs and the base cannot tell apart.

        `inputs` and `targets` are the ids that occur in the training rows, and `new_stops` end a turn.
        """


@dataclass
class LoadedInfo(ModelInfo):
    added_tokens: list[int] = field(default_factory=list)
    """The ids that its embedding grew by."""
    attention_is_chosen: bool = False
    """Whether --model.attention named an implementation, which then stays."""
    given_generation: set[str] = field(default_factory=set)
    """The generation settings that --model.overrides gave, which nothing else may change."""
    revision: str | None = None
    """The commit on the Hub that it came from, or that the base of its adapter did."""
    has_merged_adapter: bool = False
    """Whether it came from an adapter's folder, and so no files hold its weights."""
    trusted: bool = False
    """Whether this launch lets its own code run."""
    teacher_layers: list[int] | None = None
    """For a student that was cut out of its teacher, which of the teacher's layers each of its own was."""
    lora: Adapters | None = None
    quantization: str | None = None
    """nf4, for a model whose matrices are packed."""


def loaded_info(model: nn.Module) -> LoadedInfo:
    """The defaults, for a model that `load_model` did not make."""
    info = own_info(model)
    return info if isinstance(info, LoadedInfo) else LoadedInfo()


@dataclass
class TokenizerInfo:
    position_limits: dict[str, int | None] = field(default_factory=dict)
    """The longest input and target of its model, under the names of their settings. Empty for an unknown model."""
    model_eos_id: int | None = None
    """The end token that its model names."""
    end_is_chosen: bool = False
    """Whether its EOS was named for a corpus, so that its model may know nothing of it."""
    highest_id_in_data: int = 0
    """The embedding needs a row for it."""
    chat_setup: dict[str, Any] = field(default_factory=dict)
    """The system prompt and the template arguments of training. It may be private, so no export has all of it."""


def tokenizer_info(tokenizer: object) -> TokenizerInfo:
    """It stays with the tokenizer and its copies, and changes to it last."""
    return vars(tokenizer).setdefault(_ATTRIBUTE, TokenizerInfo())
