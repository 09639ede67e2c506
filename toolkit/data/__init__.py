"""From files as users have them to rows of tokens."""

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.corpus import Corpus
from toolkit.data.previews import preview
from toolkit.data.rows import collate_rows

__all__ = ["Corpus", "DataConfig", "SourceConfig", "collate_rows", "preview"]
