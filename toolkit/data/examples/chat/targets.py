"""Mark a conversation's targets among its tokens, and fit them into rows."""

from array import array
from bisect import bisect_left, bisect_right
from operator import itemgetter

import numpy as np

from toolkit.data.examples.chat.encoding import SpecialTokens
from toolkit.data.examples.chat.rendering import Rendering
from toolkit.data.examples.forms import Dropped, Limit, Notes, Question
from toolkit.data.examples.store import Example
from toolkit.data.rows import IGNORE

# A mark is 0 for context and 1 for a target. A higher one stands where an earlier turn ends without its stop token. The
# target there is that token, whose id the example's note has.
_FIRST_STOP = 2
_START, _END = itemgetter(0), itemgetter(1)


def marked_tokens(special: SpecialTokens, found: Rendering, all_count: bool, enough: int | None) -> Example:
    """Past `enough` tokens, there is only a last mark that tells whether targets follow."""
    stops = list(dict.fromkeys(span.stop for span in found.targets if span.stop))
    spans = [*((span, 1) for span in found.targets), *((span, 0) for span in found.excluded)]
    ids, marks = array("I"), bytearray()
    for block in special.tokens(found.text, found.blank):
        offsets, own = block.offsets, bytearray([all_count]) * len(block.ids)
        for span, mark in spans:
            first, last = bisect_right(offsets, span.start, key=_END), bisect_left(offsets, span.end, key=_START)
            own[first:last] = bytes([mark]) * (last - first)
            if mark and span.stop and last < len(own) and (last or _START(offsets[0]) == span.end):
                own[last] = _FIRST_STOP + stops.index(span.stop)
        ids.extend(block.ids)
        marks += own
        if enough and len(ids) > enough:
            marks[-1] = marks[-1] or all_count or any(span.end > _END(offsets[-1]) for span in found.targets)
            break
    marks[:1] = bytes(len(marks[:1]))
    note = " ".join(map(str, special.tokenizer.convert_tokens_to_ids(stops))) if stops else ""
    return Example(np.frombuffer(ids, np.uint32), np.frombuffer(marks, np.uint8), note)


def targets_of(example: Example) -> np.ndarray:
    targets = np.where(example.marks[1:], example.ids[1:], IGNORE)
    for mark, stop in enumerate(example.note.split(), _FIRST_STOP):
        targets[example.marks[1:] == mark] = int(stop)
    return targets


def last_answer(example: Example) -> Question | None:
    """The last run of targets. None for a text that is learnt from its start, and so has no prompt."""
    end = np.flatnonzero(example.marks)[-1] + 1
    start = np.flatnonzero(example.marks[:end] == 0)[-1] + 1
    return Question(example.ids[:start].tolist(), example.ids[start:end].tolist()) if start > 1 else None


def fitted(example: Example, limit: Limit, notes: Notes, scored: bool) -> list[Example]:
    """A row that is cut at the limit; or, for an example that is `scored`, as many as keep all its targets."""
    (ids, marks, note), size = example, limit.tokens + 1
    if not marks[: None if scored else size].any():
        raise Dropped(f"example| with no target within {limit.cause}")
    if len(marks) <= size or not marks[size:].any():
        return [Example(ids[:size], marks[:size], note)]
    if not scored:
        notes.notices.append(f"are cut at {limit.cause}")
        return [Example(ids[:size], marks[:size], note)]
    notes.notices.append(f"are scored in windows of {limit.cause}")
    windows, left = [], np.flatnonzero(marks)
    while len(left):  # Each target once, after at least half a window of context.
        end = min(left[-1] + 1, max(size, left[0] + size // 2))
        start = max(0, end - size)
        windows.append(Example(ids[start:end], marks[start:end] * (np.arange(start, end) >= left[0]), note))
        left = left[np.searchsorted(left, end) :]
    return windows
