"""What a batch holds beside its tokens reaches the task, the model, or a refusal."""

import pytest
import torch

from tests.recipes.support import save_model, tokenizer
from tests.tasks.test_causal_lm import build
from toolkit import Engine, UsageError
from toolkit.data import answer_row, collate_rows
from toolkit.tasks import CausalLM, Classification, Seq2Seq


def test_only_the_answer_is_a_target():
    batch = collate_rows([answer_row([5, 6, 7], [8, 9]), answer_row(torch.tensor([5]), [4]), answer_row([3], [])])
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8], [5, 0, 0, 0], [3, 0, 0, 0]]
    assert batch["targets"].tolist() == [[-100, -100, 8, 9], [4, -100, -100, -100], [-100] * 4]
    assert batch["length"].tolist() == [4, 1, 1]
    with pytest.raises(UsageError, match="at least one token"):
        answer_row([], [1])


def test_each_row_keeps_its_own_fields():
    images = torch.randn(2, 3, 4, 4)
    first = answer_row([1], [2, 3, 4], advantage=0, image=images[0], old=[1, 2, 3], text="a")
    second = answer_row([1], [2], advantage=0.5, image=images[1].numpy(), old=[0.25], text="b")
    batch = collate_rows([first, second])
    assert torch.equal(batch["image"], images) and batch["text"] == ["a", "b"]
    assert batch["advantage"].tolist() == [0, 0.5] and batch["advantage"].dtype == torch.float32
    assert batch["old"].tolist() == [[1, 2, 3], [0.25, 0, 0]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([answer_row([1], [2]), answer_row([1], [2], image=1)], 'Only some rows have "image"'),
        ([answer_row([1], [2], image=torch.ones(size, 4)) for size in (2, 3)], '"image" has another shape'),
        ([{"input_ids": [1], "labels": [1]}], "found input_ids, labels"),
        ([torch.ones(3)], "found a Tensor"),
    ],
)
def test_rows_that_form_no_batch_are_refused(rows, message):
    with pytest.raises(UsageError, match=message):
        collate_rows(rows)


def loss_of(task, model, batch):
    task.setup(Engine(model, torch.optim.SGD(model.parameters()), precision="fp32"))
    return task.loss(model.eval(), task.to_device(batch, model.device))


class OwnLoss(CausalLM):
    def loss(self, model, batch):
        return self.log_probs(model, batch).sum()


def test_a_causal_model_gets_no_other_input_and_says_so():
    def batch(**fields):
        return collate_rows([answer_row([1, 2], [3], **fields)] * 2)

    image = torch.ones(3, 4, 4)
    with pytest.raises(UsageError, match='"pixel_values", which LlamaForCausalLM does not take'):
        loss_of(CausalLM(), build("llama"), batch(pixel_values=image))
    for task in (CausalLM(), OwnLoss()):
        with pytest.raises(UsageError, match='"token_type_ids", and CausalLM gives GPT2LMHeadModel only token ids'):
            loss_of(task, build("gpt2"), batch(token_type_ids=[0, 1]))
    assert loss_of(OwnLoss(), build("llama"), batch(old_log_probs=[0.0, 1.0])) < 0
    assert loss_of(CausalLM(), build("llama"), batch(index=3, text="a"))[0] > 0


def text_batch(labels):
    ids = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 7]])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor(labels)}


def test_a_classifier_gets_what_it_takes_and_refuses_the_rest(tmp_path):
    model = save_model(tmp_path, "layoutlm", "SequenceClassification", noise=0.1, intermediate_size=16)
    batch = text_batch([0, 1])
    boxes = torch.randint(500, (2, 5, 4), generator=torch.Generator().manual_seed(0)).sort().values
    losses = loss_of(Classification(), model, {**batch, "bbox": boxes, "index": torch.arange(2)})[1]["losses"]
    alone = model.cpu()(batch["input_ids"][:1, 2:], bbox=boxes[:1, 2:], labels=batch["labels"][:1]).loss
    torch.testing.assert_close(losses[0].cpu(), alone)
    with pytest.raises(UsageError, match='"pixel_values", which LayoutLMForSequenceClassification does not take'):
        loss_of(Classification(), model, {**batch, "pixel_values": torch.ones(2, 3, 4, 4)})


def test_an_encoder_decoder_gets_what_it_takes_and_refuses_the_rest(tmp_path):
    model, task = save_model(tmp_path, "t5", "Seq2SeqLM", noise=0.1), Seq2Seq(tokenizer(), 2)
    batch = {**text_batch([[8, 9, 10], [11, 12, 13]]), "decoder_attention_mask": torch.tensor([[1, 0, 1]] * 2)}
    found = loss_of(task, model, {**batch, "references": ["a", "b"]})[0]
    torch.testing.assert_close(found.cpu(), model.cpu()(**batch).loss)
    with pytest.raises(UsageError, match='"pixel_values", which T5ForConditionalGeneration does not take'):
        loss_of(task, model, {**batch, "pixel_values": torch.ones(2, 3, 4, 4)})
