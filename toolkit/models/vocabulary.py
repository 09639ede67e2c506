"""Give a model's embedding a row for each token that its tokenizer has added."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from toolkit.console import log, plural
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.errors import UsageError, some
from toolkit.loaded_info import tokenizer_info

_ROWS_AT_ONCE = 1024


def spare_ids(tokenizer: Any, *also_used: str | None) -> set[int]:
    """Those of the special tokens that no row will hold."""
    in_use = "".join(map(str, [tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, *also_used]))
    return {
        index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content not in in_use
    }


def fit_embeddings(model: Any, tokenizer: Any, *, reads_special_tokens: bool, keeps_size: bool) -> list[int]:
    """Grow the embedding to the tokenizer's size, and return the ids of the new rows."""
    rows, needed = model.get_input_embeddings().weight.shape[0], max(tokenizer.get_vocab().values()) + 1
    if rows > 2 * needed + 128:
        log.warning("The tokenizer uses only %s of the model's %s embeddings.", f"{needed:,}", f"{rows:,}")
    beyond = list(range(rows, needed))
    unused = spare_ids(tokenizer, tokenizer.pad_token, tokenizer.unk_token, tokenizer.cls_token, tokenizer.sep_token)
    if not keeps_size and reads_special_tokens:
        unused = set()
    elif not keeps_size:
        # Some models' own tokenizers end in a mask or image token that has no embedding, and that no text produces.
        roles = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
        unused &= set(tokenizer.convert_tokens_to_ids(list(roles)))
    if unused.issuperset(beyond) and tokenizer_info(tokenizer).highest_id_in_data < rows:
        return []
    if keeps_size or not tokenizer.added_tokens_decoder.keys() >= set(beyond):
        raise UsageError(
            f"The tokenizer has {needed:,} tokens, and the model's embedding only {rows:,}. Use the model's own "
            f"--model.tokenizer, or train from scratch with --model.overrides.vocab_size {needed}."
        )
    grow_embeddings(model, needed)
    log.info(
        "The embedding grows from %s to %s rows, for %s: %s. Each starts as the mean of the others.",
        f"{rows:,}",
        f"{needed:,}",
        plural(len(beyond), "added token"),
        some([repr(token) for token in tokenizer.convert_ids_to_tokens(beyond)]),
    )
    return beyond


def grow_embeddings(model: Any, size: int) -> None:
    if size > model.get_input_embeddings().weight.shape[0]:
        resize_embeddings(model, size)


def resize_embeddings(model: Any, size: int) -> None:
    """Extend or cut, in place, every tensor that has an entry for each token. Tied weights stay tied.

    A new entry is the mean of the old ones, so a new token starts no likelier than the average one. It is the same
    whether the model was loaded in fp32 or bf16. Its weights may be deferred.
    """
    rows = model.get_input_embeddings().weight.shape[0]
    if size == rows:
        return
    larger = copy.deepcopy(model.config)
    _set_sizes(_configs(larger), rows, size)
    with torch.device("meta"):
        pattern = type(model)._from_config(larger)
    if pattern.get_input_embeddings().weight.shape[0] != size:
        raise UsageError(
            f"The embedding of {type(model).__name__} cannot grow to {size:,} tokens. Use the model's own tokenizer."
        )
    shapes = {name: tensor.shape for name, tensor in pattern.state_dict().items()}
    for name, tensor in model.state_dict(keep_vars=True).items():
        for dim, wanted in enumerate(shapes.get(name, ())):
            if tensor.shape[dim] != wanted:
                shape = [*tensor.shape[:dim], wanted, *tensor.shape[dim + 1 :]]
                extended = _extended(deferred.source_of(model, tensor), tensor.shape, tensor.dtype, dim)
                deferred.set_values(model, tensor, extended, shape)
    _set_sizes(_configs(model.config), rows, size)
    _set_sizes(model.modules(), rows, size)
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.num_embeddings = module.weight.shape[0]
        elif isinstance(module, nn.Linear):
            module.out_features = module.weight.shape[0]
        if isinstance(own := getattr(module, "config", None), transformers.PreTrainedConfig):
            _set_sizes([own], rows, size)  # A part may hold a copy.


def restore_sizes(config: Any, base: Any) -> None:
    """Give a config the vocabulary's sizes of its base's."""
    base = base if type(base) is type(config) else base.get_text_config()
    for name, value in vars(base).items():
        if "vocab_size" in name:
            setattr(config, name, value)


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _configs(part)


def _set_sizes(owners: Any, old: int, new: int) -> None:
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if "vocab_size" in name and isinstance(value, int) and value == old:
                setattr(owner, name, new)


def _extended(source: deferred.Source, shape: torch.Size, dtype: torch.dtype, dim: int) -> deferred.Source:
    """The source of a tensor that has been resized from `shape` along `dim`."""

    def read(piece: Piece) -> Tensor:
        if all(stop <= shape[dim] for _, stop in piece.runs[dim]):
            return source(Piece(shape, piece.runs))
        old = source(Piece.whole(shape))
        blocks = old.split(_ROWS_AT_ONCE, dim)
        total = sum(block.to(dtype).bfloat16().double().sum(dim, keepdim=True) for block in blocks)
        mean = torch.as_tensor(total / shape[dim]).bfloat16().to(dtype)
        values = piece.cut(mean.expand(*piece.shape)).clone(memory_format=torch.contiguous_format)
        piece.fill(values, Piece.whole(shape), old)
        return values

    return read
