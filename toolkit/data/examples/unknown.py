"""Text that a tokenizer cannot spell: it is counted, and refused where there is much of it."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

from toolkit.console import plural
from toolkit.data.examples.fitting import Fitter
from toolkit.data.examples.forms import Notes, Sets
from toolkit.data.examples.store import Stored
from toolkit.errors import UsageError
from toolkit.experiment.stored import current

_IN_INPUT = "have an input with characters that the tokenizer lacks"
_IN_MOST_OF_INPUT = "have an input that is mostly unknown to the tokenizer"
_IN_TARGET = "have a target with characters that the tokenizer lacks"
_STRAY = 0.05  # The share of training targets that may hold such characters.
_LOOKED_AT = 2**16  # Characters of a text.


class Unknown:
    def __init__(self, fitter: Fitter) -> None:
        self._fitter = fitter
        self._pieces: dict[str, tuple[list[int], str]] = {}
        self._spelt: set[str] = set()

    @cached_property
    def _id(self) -> int | None:
        """None where that token is also the end of a text, as in GPT-2, which can spell anything."""
        tokenizer = self._fitter.tokenizer
        is_shared = tokenizer.unk_token in (tokenizer.eos_token, tokenizer.bos_token, tokenizer.pad_token)
        return None if is_shared else tokenizer.unk_token_id

    def count_input(self, ids: list[int], texts: Sequence[str], notes: Notes) -> None:
        unknown = ids.count(self._id) if self._id is not None else 0
        if unknown and 2 * unknown > len(ids) - self._fitter.tokenizer.num_special_tokens_to_add(len(texts) > 1):
            notes.notices.append(_IN_MOST_OF_INPUT)
        elif unknown or any(map(self._loses_some, texts)):
            notes.notices.append(_IN_INPUT)

    def count_target(self, ids: list[int], text: str, notes: Notes) -> None:
        if self._id in ids or self._loses_some(text):
            notes.notices.append(_IN_TARGET)

    def refuse_too_many(self, train: Sets) -> None:
        """Only before a run's first step: later it would cost the work done, and the counts are shown."""
        if (launch := current()) and (launch.has_weights or launch.command["eval.only"]):
            return
        for source, stored in train.items():
            for notice, share in ((_IN_TARGET, _STRAY), (_IN_MOST_OF_INPUT, 0.5)):
                if (number := stored.notices.get(notice, 0)) > share * stored.records:
                    raise UsageError(
                        f"{source.label}: {number:,} of "
                        f"{plural(stored.records, 'example')} {notice}{self._named(stored, notice)}, so the model "
                        f"would learn {self._fitter.tokenizer.unk_token or 'a gap'} in their place. Choose a model "
                        "whose tokenizer has them; or add them with tokenizer.add_tokens, save it and give that "
                        "folder as --model.tokenizer, and the embedding will grow."
                    )

    def _named(self, stored: Stored, notice: str) -> str:
        if notice != _IN_TARGET:
            return ""
        notes = (stored[index].note[:_LOOKED_AT] for index in range(min(len(stored), 5000)))
        seen = Counter(character for note in notes for character in sorted(set(note)))
        lacking = (each for each, _ in seen.most_common() if self._is_lost(each) or self._id in self._alone(each)[0])
        shown = " ".join(map(repr, islice(lacking, 12)))
        return f" (such as {shown})" if shown else ""

    def _loses_some(self, text: str) -> bool:
        doubtful = set(text[:_LOOKED_AT]) - self._spelt
        lost = set(filter(self._is_lost, doubtful))
        self._spelt |= doubtful - lost
        return bool(lost)

    def _is_lost(self, character: str) -> bool:
        """A tokenizer with no token for the unknown leaves it out. Spaces, accents and controls may well go."""
        if unicodedata.category(character)[0] not in "LNPS":
            return False
        return not self._alone(character)[1].strip(" ▁")

    def _alone(self, character: str) -> tuple[list[int], str]:
        """A character's ids, and their tokens joined."""
        if character not in self._pieces:
            tokenizer = self._fitter.tokenizer
            ids = tokenizer(character, add_special_tokens=False)["input_ids"]
            spelt = "".join(tokenizer.convert_ids_to_tokens(ids))
            self._pieces[character] = ids, spelt
        return self._pieces[character]
