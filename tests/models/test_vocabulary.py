"""Added tokens grow the embedding."""

import copy

import pytest
import torch
import transformers

from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.support import records
from toolkit import UsageError
from toolkit.distributed.deferred import fill_whole, source_of
from toolkit.distributed.pieces import Piece
from toolkit.loaded_info import loaded_info
from toolkit.models import ModelConfig, load_model, load_tokenizer
from toolkit.models.vocabulary import grow_embeddings

BART = {"decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_attention_heads": 4}
MODELS = [
    ("llama", "CausalLM", {"tie_word_embeddings": True}),
    ("llama", "CausalLM", {"tie_word_embeddings": False}),
    ("phi", "CausalLM", {"intermediate_size": 8}),
    ("bert", "CausalLM", {"is_decoder": True}),
    ("t5", "Seq2SeqLM", {}),
    ("bart", "Seq2SeqLM", BART),
]


@pytest.mark.parametrize(("kind", "auto", "fields"), MODELS)
def test_old_logits_stay_and_new_ones_are_their_mean(tmp_path, kind, auto, fields):
    model = save_model(tmp_path / "base", kind, auto, noise=0.1, **fields).eval()
    auto_class, ids = getattr(transformers, f"AutoModelFor{auto}"), torch.tensor([[5, 6, 7]])
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if auto == "Seq2SeqLM" else {})}
    before, count = model(**inputs).logits, len(list(model.parameters()))
    config, rounded = ModelConfig(str(tmp_path / "base")), copy.deepcopy(model).bfloat16()
    empty = load_model(config, load_tokenizer(config), kind=auto, deferred=True)
    for each in (model, empty, rounded):
        grow_embeddings(each, 262)
    assert len(list(model.parameters())) == count
    head, expected = empty.get_output_embeddings().weight, model.get_output_embeddings().weight
    for start, stop in ((250, 259), (255, 261), (260, 262)):
        assert torch.equal(source_of(empty, head)(Piece.rows(head.shape, start, stop)), expected[start:stop])
    fill_whole(empty)
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(rounded.get_output_embeddings().weight[259:].float(), model.get_output_embeddings().weight[259:])
    model.save_pretrained(tmp_path / "grown")
    after = auto_class.from_pretrained(tmp_path / "grown")(**inputs).logits
    torch.testing.assert_close(after[..., :259], before)
    torch.testing.assert_close(after[..., 259:], before.mean(-1, keepdim=True).expand(-1, -1, 3), atol=2e-3, rtol=0)


def loaded(**settings):
    config = ModelConfig("base", **settings)
    return load_model(config, load_tokenizer(config))


@pytest.mark.parametrize("special", [False, True])
def test_added_tokens_get_rows_and_the_base_stays_the_same(recipe, said, special):
    save_model("base")
    plain, larger = loaded(), tokenizer()
    larger.add_tokens(["<gate>", "<wall>"], special_tokens=special), larger.save_pretrained("base")
    grown = loaded()
    assert (loaded_info(plain).added_tokens, loaded_info(grown).added_tokens) == ([], [259, 260])
    assert loaded_info(grown).identity == loaded_info(plain).identity
    assert "grows from 259 to 261 rows, for 2 added tokens: '<gate>', '<wall>'" in said()


def test_an_embedding_of_a_given_size_does_not_grow(recipe):
    save_model("base")
    larger = tokenizer()
    larger.add_tokens(["<gate>"]), larger.save_pretrained("base")
    with pytest.raises(UsageError, match="embedding only 259"):
        loaded(from_scratch=True, overrides={"vocab_size": 259})


def test_a_mask_token_gets_a_row_only_where_the_data_may_hold_it(recipe):
    save_model("base")
    larger = tokenizer()
    larger.add_special_tokens({"mask_token": "<mask>"}), larger.save_pretrained("base")
    assert loaded_info(loaded()).added_tokens == []
    write_lines("rows.jsonl", [{"prompt": "a", "completion": "<mask>"}])
    flags = f"--model.name base --data.train rows.jsonl --data.validation rows.jsonl --data.special_tokens {QUICK}"
    for _ in range(2):
        run = "--max_steps 30 --stop_after 15 --optim.lr 0.02 --eval.each_epoch false --output_dir run"
        assert recipe(f"{flags} {run}", "finetune") == 0
    assert records("run")[-1]["eval/validation/accuracy"] == 1
    assert transformers.AutoModelForCausalLM.from_pretrained("run/model").lm_head.weight.shape[0] == 260
