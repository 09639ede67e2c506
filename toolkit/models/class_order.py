"""A trained classifier's outputs follow their classes' names into another order."""

from functools import partial
from typing import Any

import torch
from torch import nn

from toolkit.console import log
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.errors import UsageError


def stored_labels(known: Any) -> list[str]:
    """The labels of a config whose model already classifies, in its order."""
    classifies = any(name.endswith("ForSequenceClassification") for name in known.architectures or ())
    if not classifies or known.num_labels < 2:
        return []
    return [str(known.id2label[index]) for index in range(known.num_labels)]


def order_head(model: Any, trained: list[str], only_scored: bool) -> None:
    """Give each class the output that was trained for its name. Classes with new names share the rest, in order."""
    wanted = [str(label) for label in model.config.id2label.values()]
    names = [label.strip().casefold() for label in trained]
    places = [_place(label.strip().casefold(), names) for label in wanted]
    places = [place if places.count(place) == 1 else None for place in places]
    free = [index for index in range(len(trained)) if index not in places]
    if len(free) > 1 and not trained[0].startswith("LABEL_"):
        if only_scored:
            raise UsageError(
                f"The model's classes are {', '.join(trained)}, and nothing tells which is which of "
                f"{', '.join(wanted)}. Use the model's names in the data, or their numbers."
            )
        log.info("The head was trained for %s, and now learns %s.", ", ".join(trained), ", ".join(wanted))
    order = [free.pop(0) if place is None else place for place in places]
    last = [each for each in model.modules() if isinstance(each, nn.Linear) and each.out_features == len(order)][-1]
    for parameter in last.parameters():
        deferred.set_values(model, parameter, partial(_reordered, deferred.source_of(model, parameter), order))


def _reordered(source: deferred.Source, order: list[int], piece: Piece) -> torch.Tensor:
    return piece.cut(source(Piece.whole(piece.shape))[order])


def _place(label: str, names: list[str]) -> int | None:
    """By its name, or else as a short form, such as pos for positive."""
    if label in names:
        return names.index(label)
    near = [index for index, name in enumerate(names) if name.startswith(label) or label.startswith(name)]
    return near[0] if len(near) == 1 else None
