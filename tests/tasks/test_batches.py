"""What a batch holds beside its tokens reaches the task, the model, or a refusal."""

import pytest
import torch

from toolkit import UsageError
from toolkit.data import answer_row, collate_rows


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
