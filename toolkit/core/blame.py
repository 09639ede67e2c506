"""Say where a step stopped being finite."""

import torch
from torch import Tensor

from toolkit.core.engine import Engine
from toolkit.core.passes import Pass
from toolkit.distributed.pieces import local
from toolkit.loader.batches import Share

SHOWN = 8


def blame(engine: Engine, share: Share, passes: list[Pass], losses: list[Tensor]) -> str:
    """The parameters and rows involved, over all ranks. Every rank calls this, before the gradients are cleared."""
    gradients = {name: p.grad for name, p in engine.model.named_parameters() if p.grad is not None}
    held = [grad.coalesce().values() if grad.is_sparse else local(grad) for grad in gradients.values()]
    finite = torch.stack([each.isfinite().all() for each in (*held, *losses)]).tolist() if held or losses else []
    names = [name for name, fine in zip(gradients, finite, strict=False) if not fine]
    rows = {
        each.place: (fine, share.rows[each.place])
        for each, fine in zip(passes, finite[len(held) :], strict=True)
        if each.weight
    }
    ranks = engine.layout.world.gather((names, rows))

    names = list(dict.fromkeys(name for names, _ in ranks for name in names))
    batches = [
        batch for _, batch in sorted({place: batch for _, rows in ranks for place, batch in rows.items()}.items())
    ]
    bad = [row for fine, rows in batches if not fine for row in rows]
    kind = "rows" if share.indexed else "this step's rows"
    where = (
        f"the loss of {kind} {_some(bad)}"
        if bad
        else f"a finite loss on {kind} {_some([r for _, b in batches for r in b])}"
    )
    return f"{where}; the gradient of {_some(names)}" if names else where


def _some(items: list[str] | list[int]) -> str:
    return ", ".join(map(str, items[:SHOWN])) + f" and {len(items) - SHOWN} more" * (len(items) > SHOWN)
