import pytest
import torch
import torch.nn.functional as F

from toolkit import UsageError
from toolkit.metrics import Accuracy, BitsPerByte, Perplexity, PerSource


def value(metric, outputs):
    return metric.compute({key: torch.as_tensor(total).tolist() for key, total in metric.measure(outputs).items()})


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("ignored_loss", [0.0, 3.0, torch.nan])
def test_uniform_logits_over_256_give_256_and_8_bits_whatever_is_ignored(shape, ignored_loss):
    targets = torch.tensor([1, 2, -100, -100])
    losses = F.cross_entropy(torch.zeros(4, 256), targets, reduction="none").masked_fill(targets < 0, ignored_loss)
    outputs = {"losses": losses, "targets": targets.view(shape)}
    assert value(Perplexity(), outputs) == pytest.approx({"perplexity": 256})
    assert value(BitsPerByte(torch.ones(256, dtype=torch.long)), outputs) == pytest.approx({"bits_per_byte": 8})


def example(device="cpu"):
    return {
        "losses": torch.tensor([1.0, 3.0, 0.0, 5.0, 0.0], device=device),
        "targets": torch.tensor([1, 2, -100, 0, -100], device=device),
        "predictions": torch.tensor([1, 0, -100, 0, 2], device=device),
        "rows": torch.tensor([0, 0, 0, 1, 1]),
        "batch": {"source": torch.tensor([0, 1]), "length": torch.tensor([3, 2])},
    }


def test_accuracy_and_each_source_ignore_negative_targets():
    assert value(Accuracy(), example()) == {"accuracy": 2 / 3}
    found = value(PerSource(["a", "b"]), example())
    assert [found[key] for key in ("a/loss", "a/accuracy", "b/loss", "b/accuracy")] == [2, 0.5, 5, 1]


@pytest.mark.parametrize("metric", [Accuracy(), Perplexity(), BitsPerByte(torch.ones(3)), PerSource(["a", "b"])])
def test_measuring_reads_nothing_from_the_device(metric):
    assert metric.measure(example("meta"))  # A meta tensor has no values, so any read raises.


def test_losses_for_other_targets_are_refused():
    with pytest.raises(UsageError, match="3 losses and 4 targets"):
        Perplexity().measure({"losses": torch.ones(3), "targets": torch.tensor([1, 2, 3, -100])})
