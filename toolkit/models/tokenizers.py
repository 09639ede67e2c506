"""Tokenizers: a model's own, plain bytes, or byte-level BPE trained on the corpus."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from toolkit import liveness
from toolkit.data.any_tokenizer import OwnTokenizer, as_transformers
from toolkit.data.cache import cached
from toolkit.data.text.corpus import Corpus
from toolkit.errors import UsageError
from toolkit.experiment.stored import decision, will_be_restored
from toolkit.files import fingerprint
from toolkit.models.config import ModelConfig, files_of
from toolkit.models.loading import describe_model
from toolkit.models.model_files import ModelFiles, loading
from toolkit.models.teachers import TeacherConfig, from_teacher

EOS = "<|endoftext|>"
BPE_SIZE, BPE_SAMPLE = 4096, 32 * 2**20


def load_tokenizer(config: ModelConfig, corpus: Corpus | None = None, *, teacher: TeacherConfig | None = None) -> Any:
    """The tokenizer that the config names. `bpe` is trained on `corpus`, less what that holds out.

    A student with no name of its own takes that of its `teacher`.
    """
    trusted = config.trust_remote_code
    if teacher and not config.name:
        config = from_teacher(teacher, config)
    of_model = files_of(config)
    name = config.tokenizer or config.name or "bpe"
    is_foreign = config.pretrained and name != config.name and not will_be_restored()
    if name.lower() == "bytes":
        tokenizer = _wrap(_byte_level(models.BPE({symbol: byte for byte, symbol in enumerate(_byte_symbols())}, [])))
    elif name.lower() != "bpe":
        files = of_model if name == config.name else files_of(ModelConfig(name, trust_remote_code=trusted))
        tokenizer = _named("--model.tokenizer" if config.tokenizer else f"--{config.section}.name", files)
    elif is_foreign:
        raise UsageError(
            f"A new bpe tokenizer would give the ids of {config.name} other meanings. Drop --model.tokenizer, or add "
            "--model.from_scratch."
        )
    else:
        tokenizer = _bpe(corpus, config.overrides.get("vocab_size", BPE_SIZE))
    if is_foreign and config.name:
        _refuse_other_ids(tokenizer, of_model)
    if teacher and teacher.name and not teacher.cache and teacher.name != name:
        _give_token_types(tokenizer, _named("--teacher.name", files_of(from_teacher(teacher, ModelConfig()))))
    describe_model(config, of_model, tokenizer)
    return tokenizer


def _give_token_types(tokenizer: Any, of_teacher: Any) -> None:
    """BERT tells the texts of a pair apart by them. Its student DistilBERT does not, and passes over them."""
    if "token_type_ids" in set(of_teacher.model_input_names) - set(tokenizer.model_input_names):
        tokenizer.model_input_names = [*tokenizer.model_input_names, "token_type_ids"]


def _named(flag: str, files: ModelFiles) -> Any:
    name = files.name
    with loading(flag, name):
        tokenizer = files.tokenizer()
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # What transformers makes up when it finds no files.
        raise UsageError(f"{name} holds no tokenizer. Name the one that it was trained with, as --model.tokenizer.")
    return tokenizer


def _refuse_other_ids(tokenizer: Any, model: ModelFiles) -> None:
    """Added tokens may be renamed, as a chat model does with the reserved ones of its base."""
    own = None
    with suppress(UsageError):
        own = _named("--model.name", model)
    if own is None:
        return
    meanings = {index: token for token, index in own.get_vocab().items()}
    added = own.added_tokens_decoder.keys() & tokenizer.added_tokens_decoder.keys()
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        if meanings.get(index, token) != token and index not in added:
            raise UsageError(
                f"Id {index} is {token!r} to --model.tokenizer, and {model.name} has learnt it as "
                f"{meanings[index]!r}. Drop --model.tokenizer, or add --model.from_scratch."
            )


def _bpe(corpus: Corpus | None, size: int) -> Any:
    """A stored run keeps the one that it has, whatever its data is now."""
    if not (learnt := decision("tokenizer")):
        if corpus is None or not corpus.train:
            raise UsageError(
                "There is no tokenizer. Give --model.name or --model.tokenizer. A new bpe one is trained only for "
                "pretraining, on the text in --data.train."
            )
        if size < 257:
            raise UsageError(f"--model.overrides.vocab_size {size} is below the 257 tokens that bytes and EOS need.")
        folder = corpus.config.cache / "tokenizers" / fingerprint(corpus.fingerprint(), size)
        entry = cached(folder, lambda draft: _train_bpe(corpus, size, draft), corpus.train, corpus.config.cache)
        learnt = {
            "json": str(entry.read("tokenizer.json"), "utf-8"),
            "saw held-out text": bool(corpus.holdouts.places),
        }
    if corpus:
        corpus.tokenizer = learnt
    return _wrap(Tokenizer.from_str(learnt["json"]))


def _train_bpe(corpus: Corpus, size: int, folder: Path) -> dict[str, Any]:
    tokenizer = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOS], initial_alphabet=_byte_symbols(), show_progress=False
    )
    texts = list(corpus.texts(BPE_SAMPLE))
    with liveness.working("training the tokenizer"):
        tokenizer.train_from_iterator(texts, trainer)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), "utf-8")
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
    tokenizer = as_transformers(tokenizer)
    if isinstance(tokenizer, OwnTokenizer):
        raise UsageError(f"{tokenizer.kind} does not tell its tokens' bytes. Give BitsPerByte a tensor of their sizes.")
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
