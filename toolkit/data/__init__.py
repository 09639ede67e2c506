"""From files as users have them to rows of tokens."""

from toolkit.data.chat import Chat, ChatConfig, holds_conversations
from toolkit.data.config import DataConfig
from toolkit.data.corpus import Corpus
from toolkit.data.examples import Examples
from toolkit.data.labelled import Labelled, LabelledConfig
from toolkit.data.pairs import Pairs, PairsConfig
from toolkit.data.prepared import Prepared
from toolkit.data.previews import preview
from toolkit.data.rows import collate_rows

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
    "Prepared",
    "collate_rows",
    "holds_conversations",
    "preview",
]
