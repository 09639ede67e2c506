"""Show rows as the model sees them."""

from collections.abc import Iterator
from itertools import count, groupby, islice
from typing import Any

from toolkit.console import log, plural
from toolkit.core.config import TrainConfig
from toolkit.data.mixture import Mixture
from toolkit.data.prepared import Prepared
from toolkit.data.rows import IGNORE, Row
from toolkit.data.vocabulary import Tokenizer
from toolkit.loader.data import data_info, indexed_length
from toolkit.loader.order import Epochs

LEGEND = "Each ─── starts a document. Tokens inside ⟦ ⟧ are trained on: the model learns to predict them."


def preview(data: Prepared, config: Any) -> None:
    """Say what was prepared, and print the first `config.preview` rows that training would take."""
    parts = dict(zip(data.sources, data.train.parts, strict=True)) if isinstance(data.train, Mixture) else {}
    for name, rows in (*parts.items(), *data.evals.items()):
        log.info("%s: %s, in %s", name, rows.summary(), plural(len(rows), "row"))
    if config.preview:
        log.info("\n%s", LEGEND)
    shown = next(iter(data.evals.values())) if data.train is None else data.train
    for index, row in enumerate(islice(_first_rows(shown, config), config.preview), 1):
        source = f", from {data.sources[row['source']]}" if "source" in row else ""
        log.info("\n═══ row %d%s: %s\n%s", index, source, *data.show(row))


def _first_rows(data: Any, config: TrainConfig) -> Iterator[Row]:
    if (length := indexed_length(data)) is None:
        yield from data
        return
    order = data_info(data).row_order(config.seed, config.shuffle) or Epochs(length, config.seed, config.shuffle)
    cursor = {"epoch": 0, "offset": 0}
    for step in count(1):
        indices, cursor = order.take(cursor, config.plan().batch_size(step), step)
        yield from (data[index] for index in indices.tolist())
        if cursor["epoch"]:
            return


def show_row(tokenizer: Tokenizer, row: Row) -> tuple[str, str]:
    ids, targets, positions = (row[key].tolist() for key in ("input_ids", "targets", "position_ids"))
    documents: list[list[tuple[int, bool]]] = []
    for index, token in enumerate(ids):
        if positions[index] == 0:
            documents.append([])
        documents[-1].append((token, positions[index] > 0 and targets[index - 1] != IGNORE))
        if targets[index] != IGNORE and (index + 1 == len(ids) or positions[index + 1] == 0):
            documents[-1].append((targets[index], True))
    texts = [f"───\n{_with_brackets(tokenizer, document)}" for document in documents]
    return f"{len(ids)} inputs, {sum(target != IGNORE for target in targets)} targets", "\n".join(texts)


def show_prompt(tokenizer: Tokenizer, row: Row) -> tuple[str, str]:
    return f"{len(row['prompt'])} inputs, and an answer to sample", f"───\n{tokenizer.decode(row['prompt'])}"


def _with_brackets(tokenizer: Tokenizer, document: list[tuple[int, bool]]) -> str:
    """A document's text, from its tokens and whether each is a target."""
    tokens = [token for token, _ in document]
    text, end, shown = "", 0, 0
    for is_target, run in groupby(document, key=lambda pair: pair[1]):
        end += len(list(run))
        # Decoded from the start each time, since a token's spelling can depend on what precedes it.
        whole = tokenizer.decode(tokens[:end])
        if end < len(tokens):
            whole = whole.rstrip("\ufffd")
        text += f"⟦{whole[shown:]}⟧" if is_target else whole[shown:]
        shown = len(whole)
    return text
