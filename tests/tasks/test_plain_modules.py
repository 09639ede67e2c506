"""A module that maps ids to logits trains, samples and is exported."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn

from tests.recipes.support import tokenizer as chat_tokenizer
from tests.recipes.support import write_lines
from tests.support import flat, prose, trainer
from tests.tasks.plain import Plain
from tests.tasks.test_causal_lm import example, gradients, prepared
from toolkit import ExtraModule, UsageError
from toolkit.cli import main as toolkit
from toolkit.data import Chat, ChatConfig, Corpus, DataConfig, Examples, answer_row, collate_rows
from toolkit.hooks import SampleConfig, Samples
from toolkit.metrics import Accuracy, Perplexity
from toolkit.models import Export, ModelConfig, load_model, load_tokenizer
from toolkit.tasks import CausalLM, Distillation


class OneLength(Plain):
    def embed(self, ids):
        return self.tokens(ids) + self.places


def altered(change, **options):
    model = Plain(**options)
    model.register_forward_hook(lambda module, args, logits: change(logits))
    return model


@pytest.mark.parametrize(
    "build",
    [
        Plain,
        lambda: OneLength(config=SimpleNamespace(block_size=32)),
        lambda: altered(lambda logits: (logits, None)),
        lambda: altered(lambda logits: {"logits": logits}),
        lambda: altered(lambda logits: SimpleNamespace(logits=logits)),
    ],
)
def test_the_loss_is_that_of_each_document_alone(build):
    model, alone, (batch, documents) = build(), Plain(), example()
    loss, outputs = prepared(model)[0].loss(model, batch)
    logits = torch.cat([alone(ids[None, :-1])[0] for ids in documents])
    expected = F.cross_entropy(logits, torch.cat([ids[1:] for ids in documents]))
    loss.backward(), expected.backward()
    torch.testing.assert_close((loss, gradients(model)), (expected, gradients(alone)), check_device=False)
    assert outputs["predictions"].tolist() == logits.argmax(1).tolist()


def silent_at_first():
    model = Plain(causal=False)
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)
    return model


def time_first():
    return nn.Sequential(nn.Embedding(97, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 97))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Plain(causal=False), "see later ones"),
        (silent_at_first, "see later ones"),
        (time_first, "batch_first=True"),
        (lambda: altered(lambda logits: logits / logits.shape[1]), "padding would change"),
        (lambda: nn.Sequential(Plain(), nn.BatchNorm1d(6)), "batch norm"),
        (lambda: altered(lambda logits: logits[:, [-1]]), r"^For ids.*returns shape \(2, 1, 97\).*not only the last"),
        (OneLength, "give it that as an attribute, context_length"),
        (lambda: nn.Linear(3, 3), "fails on a few token ids"),
    ],
)
def test_a_module_that_would_leak_or_fail_is_refused_at_the_start(build, message):
    model = build()
    before = flat(model)
    with pytest.raises(UsageError, match=message):
        prepared(model)
    assert torch.equal(flat(model), before)


@pytest.mark.parametrize(
    ("options", "message"), [({"context_length": 16}, "20 tokens in its row"), ({"vocabulary": 50}, "only 50 logits")]
)
def test_data_that_does_not_fit_the_module_is_refused(options, message):
    model = Plain(**options)
    with pytest.raises(UsageError, match=message):
        prepared(model)[0].loss(model, example()[0])


def run(model, **settings):
    tokenizer = load_tokenizer(ModelConfig(tokenizer="bytes"))
    data = Corpus(DataConfig(train="prose.txt", seq_len=32)).prepare(tokenizer, 0, True)
    hooks = [Samples(tokenizer, SampleConfig(prompts="the", temperature=0)), Export(tokenizer)]
    options = {"collate": data.collate, "evals": data.evals, "metrics": [Perplexity(), Accuracy()], "hooks": hooks}
    return trainer({"max_steps": 3, "output_dir": "run", **settings}, model, CausalLM(), data.train, **options).fit()


def test_a_run_samples_exports_and_is_scored_again(tmp_path, monkeypatch, said, capsys):
    monkeypatch.chdir(tmp_path)
    Path("prose.txt").write_text(prose(500))
    model = Plain(257)
    last = run(model)

    exported, tokenizer = Plain(257, seed=1), transformers.AutoTokenizer.from_pretrained("run/model")
    exported.load_state_dict(load_file("run/model/model.safetensors"))
    assert torch.equal(flat(exported), flat(model))
    ids = tokenizer("the")["input_ids"]
    while len(ids) < 32:
        ids.append(int(exported(torch.tensor([ids]))[0, -1].argmax()))
    sample = f"Sample:\n  | {tokenizer.decode(ids)}\n"
    assert sample in said()
    run(Plain(257, seed=1))  # The finished run takes no step, and still knows how long its rows were.
    assert said().count(sample) == 2

    toolkit(["export", "run/checkpoints/step-00000003", "again"])
    files = [{path.name: path.read_bytes() for path in Path(folder).iterdir()} for folder in ("again", "run/model")]
    assert files[0] == files[1]
    with pytest.raises(SystemExit):
        toolkit(["generate", "run"])
    assert "weights of a Plain, which only your own code can build" in capsys.readouterr().err
    with pytest.raises(UsageError, match="only your own code"):
        load_model(ModelConfig("again"), tokenizer)
    assert load_tokenizer(ModelConfig(tokenizer="again")).get_vocab() == tokenizer.get_vocab()

    shutil.rmtree("run/checkpoints")
    scores = run(Plain(257, seed=1), **{"eval.only": True})
    assert scores["eval/validation/perplexity"] == pytest.approx(last["eval/validation/perplexity"])


def test_it_learns_a_conversation_and_stops_at_the_end_of_its_turn(tmp_path, said):
    write_lines(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "bc"}] * 4)
    config, tokenizer = ChatConfig(train=str(tmp_path / "chats.jsonl"), holdout=0), chat_tokenizer()
    chat, model = Chat(tokenizer, config), Plain(259, context_length=32)
    data = Examples(config).prepare(chat)
    chat.teach_stops(model)
    hooks = [Samples(tokenizer, SampleConfig(prompts="a", temperature=0), chat=chat)]
    trainer({"max_steps": 30, "optim.lr": 0.05}, model, CausalLM(), data.train, collate=data.collate, hooks=hooks).fit()
    assert "Sample:\n  | a\n  | bc\n" in said() + "\n"


def test_samples_refuses_another_kind_of_module_before_the_first_step():
    ours = None
    with pytest.raises(UsageError, match="fails on a few token ids"):
        ours = trainer({"max_steps": 2}, hooks=[Samples(chat_tokenizer(), SampleConfig(prompts="a"))])
        ours.fit()
    assert ours.step == 0


def test_a_transformers_model_of_the_users_own_exports_its_weights(tmp_path):
    class Own(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PreTrainedConfig())
            self.inner = Plain()

    model = Own()
    rows, settings = [torch.arange(5)] * 4, {"max_steps": 1, "output_dir": str(tmp_path)}
    trainer(settings, model, lambda model, ids: model.inner(ids).mean(), rows, hooks=[Export()]).fit()
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), model.state_dict(), check_device=False)


def test_rows_that_were_not_collated_for_it_are_refused():
    with pytest.raises(UsageError, match=r"collate=toolkit\.data\.collate_rows"):
        trainer({"max_steps": 1}, Plain(), CausalLM(), [answer_row([1], [2])] * 4).fit()


def test_an_extra_module_is_not_exported(tmp_path):
    class Projected(CausalLM):
        projection = nn.Linear(1, 1)

        def extra_modules(self):
            return {"projection": ExtraModule(self.projection, trained=True)}

        def loss(self, model, batch):
            return super().loss(model, batch)[0] + self.projection.weight.sum()

    model, rows = Plain(), [answer_row([1], [2, 3])] * 4
    settings = {"max_steps": 1, "output_dir": str(tmp_path)}
    trainer(settings, model, Projected(), rows, collate=collate_rows, hooks=[Export()]).fit()
    assert load_file(tmp_path / "model/model.safetensors").keys() == model.state_dict().keys()


def test_a_look_ahead_that_is_slight_is_found_in_bf16():
    class Peeking(Plain):
        def forward(self, ids):
            logits = super().forward(ids)
            return logits + 0.02 * logits.roll(-1, dims=1)

    with pytest.raises(UsageError, match="see later ones"):
        trainer({"precision": "bf16"}, Peeking(), CausalLM(), [answer_row([1], [2])], collate=collate_rows)


def test_a_modules_auxiliary_loss_is_added_or_refused():
    batch, expected = example()[0], prepared(plain := Plain())[0].loss(plain, example()[0])[0]
    extra = torch.tensor(0.25, requires_grad=True)
    named = altered(lambda logits: {"logits": logits, "aux_loss": extra})
    torch.testing.assert_close(prepared(named)[0].loss(named, batch)[0].cpu(), expected.cpu() + 0.25)
    unnamed = altered(lambda logits: (logits, logits.mean()))
    with pytest.raises(UsageError, match="aux_loss"):
        prepared(unnamed)[0].loss(unnamed, batch)


def test_rows_as_people_make_them_by_hand():
    model, ids = Plain(), torch.arange(1, 13)
    task = prepared(model)[0]

    def loss(**fields):
        rows = [{"input_ids": ids[:n], "targets": ids[:n] + 1, "position_ids": ids[:n] - 1} for n in (12, 9)]
        rows = [row | {name: make(row["input_ids"]) for name, make in fields.items()} for row in rows]
        return task.loss(model, collate_rows(rows))[0]

    assert loss(attention_mask=torch.ones_like) == loss()
    for fields, message in (
        ({"targets": lambda inputs: inputs}, "Shift them"),
        ({"targets": lambda inputs: inputs - 2}, "target -1. Mark a position that has no target with -100"),
        ({"attention_mask": lambda inputs: inputs > 2}, "attention_mask"),
    ):
        with pytest.raises(UsageError, match=message):
            loss(**fields)
    assert answer_row([1], [2], answer="18")["answer"] == "18"
    with pytest.raises(UsageError, match='its own "length"'):
        answer_row([1], [2], length=1)


def test_a_teacher_of_another_vocabulary_is_refused():
    task, data = Distillation(CausalLM(), Plain(vocabulary=5000)), [answer_row([1], [2])]
    with pytest.raises(UsageError, match="97 logits and the teacher 5,000"):
        trainer({}, Plain(), task, data, collate=collate_rows).fit()
