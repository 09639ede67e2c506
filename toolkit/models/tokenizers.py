"""Tokenizers: a model's own, plain bytes, or byte-level BPE trained on the corpus."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from toolkit.console import log
from toolkit.data.cache import cached
from toolkit.data.corpus import Corpus
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.models.loading import ModelConfig, loading

EOS = "<|endoftext|>"
BPE_SIZE, BPE_SAMPLE = 4096, 32 * 2**20


def load_tokenizer(config: ModelConfig, corpus: Corpus | None = None) -> Any:
    """The tokenizer that the config names. `bpe` is trained on `corpus`."""
    name = config.tokenizer or config.name or "bpe"
    if config.pretrained and config.tokenizer and config.tokenizer != config.name:
        log.warning("%s was trained with its own tokenizer; with %s its ids may mean other tokens.", config.name, name)
    if name.lower() == "bytes":
        return _wrap(_byte_level(models.BPE({symbol: byte for byte, symbol in enumerate(_byte_symbols())}, [])))
    if name.lower() == "bpe":
        if corpus is None or not corpus.train:
            raise UsageError("The bpe tokenizer is trained on --data.train, and there is none. Give --model.name.")
        size = config.overrides.get("vocab_size", BPE_SIZE)
        if size < 257:
            raise UsageError(f"--model.overrides.vocab_size {size} is below the 257 tokens that bytes and EOS need.")
        folder = corpus.config.cache / "tokenizers" / fingerprint(corpus.fingerprint(), size)
        cached(folder, lambda draft: _train_bpe(corpus, size, draft))
        return _wrap(Tokenizer.from_file(str(folder / "tokenizer.json")))
    with loading("--model.tokenizer" if config.tokenizer else "--model.name", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # What transformers makes up when it finds no files.
        raise UsageError(f"{name} holds no tokenizer. Name one with --model.tokenizer, such as bytes or bpe.")
    return tokenizer


def _train_bpe(corpus: Corpus, size: int, folder: Path) -> dict[str, Any]:
    tokenizer = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOS], initial_alphabet=_byte_symbols(), show_progress=False
    )
    tokenizer.train_from_iterator(list(corpus.texts(BPE_SAMPLE)), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return {}


def _byte_level(model: Any) -> Any:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def _wrap(tokenizer: Any) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, pad_token=EOS)


def _byte_symbols() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary: itself if visible, or else a spare one."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    spare = (symbol for symbol in symbols if ord(symbol) > 255)
    return [chr(byte) if chr(byte) in symbols else next(spare) for byte in range(256)]


def token_bytes(tokenizer: Any) -> Tensor:
    """How many bytes of text each id stands for; special tokens stand for none."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    byte_level = all(symbol in vocabulary for symbol in "ĠĊ") and "▁" not in vocabulary
    sizes = [0] * (max(vocabulary.values()) + 1)
    for token, index in vocabulary.items():
        if index in added:
            sizes[index] = 0 if added[index].special else len(token.encode())
        elif byte_level:
            sizes[index] = len(token)
        else:
            sizes[index] = 1 if re.fullmatch(r"<0x\w\w>", token) else len(token.replace("▁", " ").encode())
    return torch.tensor(sizes)
