"""`format-1` holds runs of the first release on corpora that it misread. Each stopped after step 2 of 5.

`next.json` has the rows that the release goes on to train on.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, contents, records
from toolkit.tasks import CausalLM

HERE = Path(__file__).parent / "format-1"
NEXT = json.loads((HERE / "next.json").read_bytes())
EOS = 256


@pytest.fixture(autouse=True)
def _stored(tmp_path):
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/released/0.1.0/stored/base", tmp_path / "base")


@pytest.fixture
def trained(monkeypatch):
    """The inputs and targets of the rows that were trained on."""
    seen, scores = [], CausalLM.scores

    def spy(self, model, batch):
        for index, length in enumerate(batch["length"].tolist() if model.training else []):
            seen.append({key: batch[key][index, :length].tolist() for key in ("input_ids", "targets")})
        return scores(self, model, batch)

    monkeypatch.setattr(CausalLM, "scores", spy)
    return seen


def carry_on(recipe, run, name="pretrain", more=""):
    for steps in (1, 9):  # The second launch reads what the first has stored.
        assert recipe(f"--output_dir {run} --stop_after {steps} --workers 0 {more}", name) == 0
    assert [each["step"] for each in records(run)] == [1, 2, 3, 4, 5]


def letters(rows):
    return [own for row in rows if (own := [token for token in row if token != EOS])]


def test_a_padded_matrix_goes_on_with_the_same_rows_without_their_padding(recipe, trained, said):
    carry_on(recipe, "padded")
    assert letters(row["input_ids"] for row in trained if max(row["targets"]) >= 0) == letters(NEXT["padded"]) != []
    assert not any(pair == (EOS, EOS) for row in trained for pair in zip(*row.values(), strict=True))
    assert said().count("were misread") == 1


def test_an_indexed_file_goes_on_with_the_same_rows_and_their_borders(recipe, trained, said):
    carry_on(recipe, "indexed")
    assert [row["input_ids"] for row in trained] == NEXT["indexed"]
    assert all(-100 in row["targets"] for row in trained) and said().count("were misread") == 1


@pytest.mark.parametrize("run", ["padded-stream", "indexed-stream"])
def test_a_stream_goes_on_from_its_buffer(recipe, trained, said, run):
    carry_on(recipe, run)
    assert [row["input_ids"] for row in trained] == NEXT[run] and said().count("were misread") == 1


def test_a_changed_token_is_still_other_data(recipe, capsys):
    matrix = np.load("padded.npy")
    matrix[3, 1] ^= 1
    np.save("padded.npy", matrix)
    assert recipe("--output_dir padded") == 2 and "other data" in capsys.readouterr().err


def test_a_cache_keeps_the_rows_that_were_read_right_and_scores_the_others_beside_them(recipe):
    before = contents("cache")
    shutil.copytree("cached", "again")
    carry_on(recipe, "cached", "distill")
    carry_on(recipe, "again", "distill", "--teacher.cache fresh")
    assert before.items() <= contents("cache").items()
    for key in ("train/kd_loss", "eval/validation/teacher_perplexity"):
        losses = [[each[key] for each in records(run)[2:] if key in each] for run in ("cached", "again")]
        assert losses[0] and losses[0] == pytest.approx(losses[1], rel=1e-3, abs=1e-6)
    (added,) = Path("cache").glob("more-*/ends.npy")
    assert 0 < len(np.load(added)) - 1 <= 6 < len(np.load("cache/train/ends.npy")) - 1  # Five rows have such labels.
    flags = "--model.name base --teacher.cache cache --data.train labels.jsonl --data.seq_len 16 --data.holdout 0.2"
    for _ in range(2):  # A new student, without the teacher.
        assert recipe(f"{flags} --max_steps 2 --stop_after 1 --workers 0 --output_dir new", "distill") == 0
