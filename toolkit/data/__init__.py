"""From files as users have them to rows of tokens."""

# ruff: noqa: E402
from toolkit.lazy_torchao import import_transformers_quantizers

import_transformers_quantizers()

from toolkit.data.config import DataConfig
from toolkit.data.examples.chat import Chat, ChatConfig, Preferences, PreferencesConfig, holds_conversations
from toolkit.data.examples.examples import Examples
from toolkit.data.examples.labelled import Labelled, LabelledConfig
from toolkit.data.examples.pairs import Pairs, PairsConfig
from toolkit.data.prepared import Prepared
from toolkit.data.previews import preview
from toolkit.data.rows import answer_row, collate_rows
from toolkit.data.text.corpus import Corpus

__all__ = [
    "Chat",
    "ChatConfig",
    "Corpus",
    "DataConfig",
    "Examples",
    "Labelled",
    "LabelledConfig",
    "Pairs",
    "PairsConfig",
    "Preferences",
    "PreferencesConfig",
    "Prepared",
    "answer_row",
    "collate_rows",
    "holds_conversations",
    "preview",
]
