import math
from unittest.mock import Mock

import evaluate
import pytest

from toolkit import UsageError
from toolkit.metrics import Scored

SCRIPT = """
import datasets
import evaluate
import numpy as np
import torch


class Own(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string"))
        return evaluate.MetricInfo(description="", citation="", inputs_description="", features=features)

    def _compute(self, predictions, references):
        sizes = [len(each) for each in predictions]
        return {result}
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a metric that returns the given expression."""
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path / "cache")

    def write(result, name="own"):
        path = tmp_path / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(SCRIPT.format(result=result))
        return str(path)

    return write


def compute(scored, rows):
    """On texts whose mean length is 3."""
    texts = {1: ["abc"], 2: ["a", "abcde"], 3: ["a", "ab", "abcdef"], 4: ["a", "ab", "abcd", "abcde"]}[rows]
    return scored.compute({"prediction": texts, "reference": texts})


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("0.5", {"own": 0.5}),
        ("torch.tensor(0.5)", {"own": 0.5}),
        ("sizes", {"own": 3}),
        ("{'a': np.float32(1), 'b': torch.tensor(2), 'c': np.array(3), 'hash': 'x'}", {"a": 1, "b": 2, "c": 3}),
        ("{'f1': sizes, 'recall': torch.tensor(sizes)}", {"f1": 3, "recall": 3}),
        ("{'pair': (7, 8), 'score': 1}", {"own": 1, "pair_0": 7, "pair_1": 8}),
        ("{'three': np.arange(3)}", {"three_0": 0, "three_1": 1, "three_2": 2}),
        ("{'all': {'size': sizes, 'low': {'f': 1}}}", {"all_size": 3, "all_low_f": 1}),
        (
            "{'row': [{'size': each, 'pair': [1, 2]} for each in sizes]}",
            {"row_size": 3, "row_pair_0": 1, "row_pair_1": 2},
        ),
        ("{'loss': 1}", {"own_loss": 1}),
    ],
)
def test_every_number_is_taken_under_the_same_keys_for_any_number_of_rows(script, result, expected):
    scored = Scored([script(result)], texts=True)
    assert scored.keys == list(expected)
    for rows in (1, 2, 3, 4):
        assert compute(scored, rows) == expected


def test_a_score_that_a_set_lacks_keeps_its_key(script):
    scores = compute(Scored([script("{'a': 1 if len(sizes) > 1 else None}")], texts=True), 1)
    assert math.isnan(scores["a"])


def test_metrics_with_one_key_both_show(script):
    names = [script("{'bleu': 1, 'f1': 2}", "first"), script("{'f1': 3}", "second"), "bleu", "sacrebleu"]
    scored = Scored(names, texts=True)
    assert scored.keys == ["first_bleu", "f1", "second_f1", "bleu"]
    assert compute(scored, 2) == {"first_bleu": 1, "f1": 2, "second_f1": 3, "bleu": 0}
    with pytest.raises(UsageError, match="so does another metric"):
        Scored([script("{'f1': 1}", f"{folder}/same") for folder in "abc"], texts=True)


@pytest.mark.parametrize("result", ["None", "{}", "{'verdict': 'good', 'texts': predictions}"])
def test_a_metric_without_a_number_is_refused(script, result):
    with pytest.raises(UsageError, match="gives no number"):
        Scored([script(result)], texts=True)


def test_a_download_from_the_hub_is_not_reported(script, monkeypatch):
    report = Mock()
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", False)
    monkeypatch.setattr(evaluate.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(evaluate.loading, "head_hf_s3", report)
    monkeypatch.setattr(evaluate.loading, "cached_path", Mock(return_value=script("0.5")))
    evaluate.load("someone/own")
    assert report.call_count == 1
    assert Scored(["someone/own"], texts=True).keys == ["own"] and report.call_count == 1
