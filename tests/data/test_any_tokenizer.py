"""Corpus with tokenizers other than transformers' fast ones with an EOS. The reference is each one's own encode."""

import json
import string
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import models, pre_tokenizers, processors

from tests.recipes.support import QUICK, save_model
from tests.support import finish, prose, start
from toolkit.data import Corpus, DataConfig
from toolkit.data.tokenizer_state import state_digest
from toolkit.errors import UsageError
from toolkit.models import Export, as_tokenizer, token_bytes

TEXTS = ["the cat", "a dog sat", "the End"]
LETTERS = string.ascii_letters + " \n.,"
OFFSET = 0


class Letters:
    """As in nanoGPT: a character that it has not met is a KeyError."""

    vocab_size, eos_token_id = 300, 299

    def __init__(self, alphabet=LETTERS):
        self.ids = {letter: index for index, letter in enumerate(alphabet)}

    def encode(self, text):
        return [self.ids[letter] + OFFSET * text.startswith("a dog") for letter in text]

    def decode(self, ids):
        return "".join(list(self.ids)[index] for index in ids)


class Framed(Letters):
    def encode(self, text):
        return [298, *super().encode(text), 299]


class LikeTiktoken:
    n_vocab, eot_token = 257, 256

    def encode(self, text):
        raise ValueError("a disallowed special token")

    def encode_ordinary(self, text):
        return list(text.encode())


class Slow(transformers.PreTrainedTokenizer):
    vocab_size = len(LETTERS)

    def __init__(self, lower=False):
        self.lower = lower
        super().__init__(sep_token="[SEP]")

    def get_vocab(self):
        return {letter: index for index, letter in enumerate(LETTERS)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return list(text.lower() if self.lower else text)

    def _convert_token_to_id(self, token):
        return LETTERS.index(token)

    def _convert_id_to_token(self, index):
        return LETTERS[index]


def backend(*special, template=None):
    made = tokenizers.Tokenizer(models.BPE({letter: index for index, letter in enumerate(LETTERS)}, []))
    made.pre_tokenizer = pre_tokenizers.Split("\n", "isolated")
    made.add_special_tokens(list(special))
    if template:
        ids = [(token, made.token_to_id(token)) for token in special]
        made.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    return made


def like_bert():
    made = backend("[CLS]", "[SEP]", template="[CLS] $A [SEP]")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, cls_token="[CLS]", sep_token="[SEP]")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def prepared(tokenizer, texts=TEXTS, **settings):
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    config = DataConfig(train="a.jsonl", seq_len=10**5, holdout=0, cache_dir="cache", **settings)
    return Corpus(config).prepare(tokenizer, shuffle=False)


def tokens(tokenizer, texts=TEXTS, **settings):
    row = next(iter(prepared(tokenizer, texts, **settings).train))
    return [*row["input_ids"].tolist(), int(row["targets"][-1])]


def spelt(text):
    return [LETTERS.index(letter) for letter in text]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("make", "document"),
    [
        (like_bert, lambda text: [56, *spelt(text), 57]),
        (lambda: backend("<pad>", "</s>"), lambda text: [*spelt(text), 57]),
        (lambda: backend("<a>", "<z>", template="<z> $A <a>"), lambda text: [57, *spelt(text), 56]),
        (lambda: as_tokenizer(backend("<a>", "<z>"), end="<a>"), lambda text: [*spelt(text), 56]),
        (Slow, lambda text: [*spelt(text), 56]),
        (Letters, lambda text: [*spelt(text), 299]),
        (lambda: as_tokenizer(Letters(), end=100), lambda text: [*spelt(text), 100]),
        (Framed, lambda text: [298, *spelt(text), 299]),
        (LikeTiktoken, lambda text: [*text.encode(), 256]),
    ],
)
def test_a_document_is_the_tokenizers_own_ids_and_one_end(make, document, streaming):
    texts = [*TEXTS, "one long document " * 1500]  # That is tokenized in parts.
    assert tokens(make(), texts, streaming=streaming) == [index for text in texts for index in document(text)]


def test_a_row_is_shown_as_text():
    data = prepared(Letters())
    assert "t⟦he cat<end>⟧" in data.show(data.train[0])[1]


def test_the_cache_tells_tokenizers_apart_by_their_data_and_their_code(monkeypatch):
    class Shouting(Letters):
        def encode(self, text):
            return super().encode(text.replace("dog", "DOG"))

    found = [tokens(each) for each in (Letters(), Letters(LETTERS[::-1]), Shouting(), Slow(), Slow(lower=True))]
    monkeypatch.setattr(sys.modules[__name__], "OFFSET", 1)
    found.append(tokens(Letters()))
    assert len(set(map(tuple, found))) == len(list(Path("cache/tokens").glob("[!.]*"))) == 6
    tokens(Letters()), tokens(used := Slow()), tokens(used)
    assert len(list(Path("cache/tokens").glob("[!.]*"))) == 6


@pytest.mark.soak
def test_another_process_finds_the_same_cache():
    Path("key.py").write_text(
        "from tests.data.test_any_tokenizer import *\nprint(state_digest([as_tokenizer(Framed()), Slow()]))"
    )
    printed = finish(start(sys.executable, "key.py", fresh=True, PYTHONHASHSEED="7"))
    assert state_digest([as_tokenizer(Framed()), Slow()]) in printed


def test_a_stream_knows_its_tokenizer_by_what_it_does():
    class Tidied(Letters):
        def encode(self, text):
            return list(map(self.ids.__getitem__, text))

    known = [prepared(each, streaming=True).train.identity for each in (Letters(), Tidied(), Letters(LETTERS[::-1]))]
    assert known[0] == known[1] != known[2]


def changed(**attributes):
    return type("Mine", (Letters,), attributes)()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: backend("<pad>"), "no end-of-text token or separator"),
        (lambda: as_tokenizer(backend(), end="</s>"), "has no token '</s>'"),
        (lambda: "gpt2", "use load_tokenizer"),
        (lambda: changed(eos_token_id=None), "Mine names no token to end documents with"),
        (lambda: changed(eos_token_id=300), "is not among the 300"),
        (lambda: changed(vocab_size=None), "Give it a vocab_size"),
        (lambda: changed(vocab_size=20, eos_token_id=0), "gave ids from 0 to 52, and it has 20"),
        (lambda: changed(encode=lambda self, text: text.split()), "must give a list of ids"),
        (lambda: changed(encode=lambda self, text, bos: []), "missing 1 required"),
        (lambda: Letters("abc"), "KeyError"),
    ],
)
def test_a_tokenizer_that_cannot_serve_is_told_why(make, message):
    with pytest.raises(UsageError, match=message):
        tokens(make())


def test_what_an_own_tokenizer_cannot_tell_is_refused_before_training():
    for use in (Export, token_bytes, lambda tokenizer: tokens(tokenizer, special_tokens=True)):
        with pytest.raises(UsageError, match="Letters"):
            use(as_tokenizer(Letters()))


@pytest.mark.parametrize(
    ("model", "stops"),
    [("--model.tokenizer bert --model.overrides.hidden_size 16", 57), ("--model.name bert", [2, 57])],
)
def test_a_model_that_is_pretrained_with_a_separator_stops_at_it(recipe, said, model, stops):
    save_model("bert", eos_token_id=2, template=None)
    like_bert().save_pretrained("bert")
    Path("prose.txt").write_text("".join(letter for letter in prose(3000) if letter in LETTERS))
    flags = f"--data.train prose.txt --data.seq_len 16 --max_steps 1 {QUICK}"
    assert recipe(f"{flags} {model} --sample.tokens 2 --output_dir run") == 0
    assert "Each document ends with [SEP] (id 57)" in said()
    assert transformers.AutoTokenizer.from_pretrained("run/model").eos_token == "[SEP]"
    assert transformers.GenerationConfig.from_pretrained("run/model").eos_token_id == stops


@pytest.mark.soak
def test_an_override_names_the_end_of_a_tokenizer_that_has_none(recipe, capsys):
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend("<a>", "<z>")).save_pretrained("odd")
    flags = f"--data.train prose.txt --model.tokenizer odd --model.overrides.hidden_size 16 --max_steps 1 {QUICK}"
    assert recipe(flags) == 2 and "--model.overrides.eos_token_id" in capsys.readouterr().err
    assert recipe(f"{flags} --model.overrides.eos_token_id 57 --output_dir run") == 0
    assert transformers.AutoTokenizer.from_pretrained("run/model").eos_token == "<z>"
