"""The toolkit's task in a bare PyTorch loop, which leaves only the loop's own cost as the difference."""

import numpy as np
from peers.common import DEVICE, adamw, autocast, flags, update, windows
from transformers import AutoModelForCausalLM

from toolkit.data.rows import collate_rows, make_row
from toolkit.distributed.process import keep_freed_memory
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.head import Head
from toolkit.tasks import CausalLM


def main() -> None:
    args = flags()
    keep_freed_memory()
    model, task = AutoModelForCausalLM.from_pretrained(args.model).to(DEVICE).train(), CausalLM()
    task.decoders[model], optimizer = Decoder(head=Head()), adamw(model, args.lr)
    rows = [make_row(row.numpy(), np.array([0])) for row in windows(args)]
    batches = [collate_rows(rows[start : start + args.rows]) for start in range(0, len(rows), args.rows)]
    for step, batch in enumerate(batches, 1):
        with autocast(args):
            loss, _ = task.loss(model, batch)
        update(step, loss, model, optimizer)


if __name__ == "__main__":
    main()
