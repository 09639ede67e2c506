"""Which examples are held out."""

from collections.abc import Mapping

import numpy as np

from toolkit import migration
from toolkit.console import plural
from toolkit.data.examples.store import Reordered, Stored
from toolkit.data.holdout import Choice, Holdouts, fill_room
from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError
from toolkit.loader.permutation import permute

MOST = 2000
NO_ROWS = np.empty(0, np.int64)


def as_the_run_has_it(index: int, source: Source, stored: Stored, holdouts: Holdouts) -> Stored:
    """The examples of the training source `index`, in the order of a stored run that read some of them otherwise."""
    if not (holdouts.places or holdouts.aliases):
        return stored
    views = [stored if order is None else Reordered(stored, order) for order in migration.former_orders(stored)]
    if migration.ANY_SOURCE in holdouts.places:
        return views[0] if views else stored
    for view in views:
        if stored.digest not in holdouts.places:
            holdouts.confirm(index, source.label, view.digest, _trained(len(view), holdouts))
        if view.digest in holdouts.aliases:
            return view
    return stored


def _trained(total: int, holdouts: Holdouts) -> int:
    """How many examples are trained on, of a source that is divided by place."""
    return total - migration.held_size(total, holdouts.fraction, of_tokens=False) if holdouts.wanted else total


def held_examples(
    sources: Mapping[Source, Stored], holdouts: Holdouts, labelled: Mapping[Source, np.ndarray]
) -> dict[Source, np.ndarray]:
    """Each source's, in order. A record and all its copies, in any source, are on one side.

    The choice is among the examples that are `labelled`, so that the others do not change it.
    """
    held = {}
    for source, stored in sources.items():
        digest, total = stored.digest, len(stored)
        if not holdouts.wanted:
            held[source] = NO_ROWS
        elif holdouts.is_placed(digest) and (size := holdouts.places.get(digest) or _trained(total, holdouts)) < total:
            holdouts.places[digest] = size
            held[source] = np.sort(permute(np.arange(total - size), total, seed=0))
    by_content = {source: stored for source, stored in sources.items() if source not in held}
    for source, stored in by_content.items():
        if labelled[source].any():
            _fill_up(source, stored.keys[labelled[source]], holdouts)
    for source, stored in by_content.items():
        held[source] = np.flatnonzero(np.isin(stored.keys, holdouts.keys))
        if len(held[source]) == len(stored) or (labelled[source].any() and not len(held[source])):
            raise UsageError(
                f"{source.flag}: {source.label} has {plural(len(np.unique(stored.keys)), 'distinct example')}, too few "
                "to hold a part out. Give more, or --data.validation, or --data.holdout 0."
            )
    return _with_their_prompts(sources, labelled, held)


def _with_their_prompts(
    sources: Mapping[Source, Stored], labelled: Mapping[Source, np.ndarray], held: dict[Source, np.ndarray]
) -> dict[Source, np.ndarray]:
    """A held-out example's prompt must not be trained on alone, or the teacher would teach its answer."""
    if all(map(np.all, labelled.values())):
        return held
    prompts = np.concatenate([sources[source].prompt_keys[rows] for source, rows in held.items()])
    for source, stored in sources.items():
        held[source] = np.union1d(held[source], np.flatnonzero(~labelled[source] & np.isin(stored.keys, prompts)))
        if len(held[source]) == len(stored):
            raise UsageError(f"{source.flag}: {source.label} has only prompts that are held out. Leave it out.")
    return held


def _fill_up(source: Source, keys: np.ndarray, holdouts: Holdouts) -> None:
    """Add to what is held out already. The choice is spread over the file, which may be sorted, whatever the seed."""
    is_held = np.isin(keys, holdouts.keys)
    room = holdouts.size(len(keys), 1, MOST) - int(is_held.sum())
    is_free = holdouts.before.surely_lacks(keys) & ~is_held
    if room <= 0 or (is_held.any() and not is_free.any()):
        return
    order = permute(np.arange(len(keys)), len(keys), seed=0)
    candidates = keys[order[is_free[order]] if is_free.any() else order]  # With none free, the choice will be refused.
    distinct, firsts, copies = np.unique(candidates, return_index=True, return_counts=True)
    in_order = firsts.argsort()
    sizes = dict(zip(distinct[in_order].tolist(), copies[in_order].tolist(), strict=True))
    chosen = fill_room(sizes, room)
    if not (chosen or is_held.any()):
        chosen = [min(sizes, key=sizes.__getitem__)]
    new = np.array(chosen, np.uint64)
    holdouts.keys = np.union1d(holdouts.keys, new)
    holdouts.choices.append(Choice(source.label, new))
