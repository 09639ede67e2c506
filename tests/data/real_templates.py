"""The chat templates that ship with trl, each on a byte tokenizer that has its tags as tokens."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.recipes.support import tokenizer
from toolkit.data import Chat, ChatConfig
from toolkit.data.config import SourceConfig
from toolkit.data.examples.forms import Notes

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
OWN = [name for name in NAMES if not name.endswith("_training")]
_BAR = "[|\uff5c]"
_SPECIAL = rf"<{_BAR}[^<>\s'+{{}}]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]|</?s>|</?assistant>"
_PLAIN = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def tokenizer_for(source):
    made = tokenizer(source)
    made.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tags = {tag for tag in re.findall(_SPECIAL, source) if "DSML" not in tag}
    made.add_special_tokens({"extra_special_tokens": sorted({*tags, "<|im_start|>", "<|im_end|>"})})
    made.add_tokens(sorted(set(re.findall(_PLAIN, source))))
    return made


class Read(NamedTuple):
    text: str
    targets: list[str]
    """Each stretch that is trained on, as the model learns to write it."""
    context: str
    notices: str


class Reader:
    """Rows as training gets them, without files or a cache."""

    def __init__(self, source, made=None, **settings):
        self.tokenizer = made or tokenizer_for(source)
        self.chat, self.config = Chat(self.tokenizer, ChatConfig(**settings)), SourceConfig(path="-")

    def __call__(self, messages=None, **record):
        return self.record({"messages": messages, **record} if messages else record)

    def record(self, record):
        values = {wanted: record[own] for wanted, own in self.chat.schema(self.config).match(record).items()}
        notes, decode = Notes(), self.tokenizer.decode
        (example,) = self.chat.encode(values, self.config, notes, scored=False).examples
        notices = [*notes.notices, *(f"does not read {column}" for column in notes.unread)]
        example = example._replace(ids=example.ids.astype(np.int64))
        targets = self.chat.row(example)["targets"].tolist()
        stretches = [decode(list(run)) for trained, run in groupby(targets, lambda target: target >= 0) if trained]
        context = decode(example.ids[np.array([-1, *targets]) < 0])
        return Read(decode(example.ids), stretches, context, "\n".join(notices))


def real(name, **settings):
    return Reader((FOLDER / f"{name}.jinja").read_text("utf-8"), **settings)
