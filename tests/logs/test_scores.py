"""What a run has stored of its scores and its data follows their content, and not their wording."""

import json
from pathlib import Path

from tests.support import TINY, Tagging, prose, rows, trainer
from toolkit.checkpoint.saved import Saved


def test_a_change_of_the_search_has_a_finished_run_scored_again(tmp_path, said):
    def launch(beams):
        task = Tagging()
        task.scoring = {"num_beams": beams}
        trainer({"output_dir": tmp_path}, task=task, evals=rows(4)).fit()
        return said().count("is scored again")

    assert [launch(beams) for beams in (1, 1, 2)] == [0, 0, 1]


def test_the_data_and_the_best_score_are_stored_without_prose(recipe):
    Path("more.txt").write_text(prose(900, seed=1)), Path("held.txt").write_text(prose(300, seed=2))
    flags = "--data.train prose.txt more.txt --data.validation held.txt --checkpoint.best loss"
    assert recipe(f"{TINY} {flags} --max_steps 1 --output_dir run") == 0
    state = Saved(Path("run/checkpoints/step-00000001")).state

    def texts(value):
        if isinstance(value, dict | list):
            return [text for each in (value.values() if isinstance(value, dict) else value) for text in texts(each)]
        return [value] if isinstance(value, str) else []

    scored = json.loads(Path("run/.toolkit/scored.json").read_text())["value"]
    stored = texts([state["identity"]["data"], state["parts"]["best"]["basis"], scored])
    assert len(stored) >= 3 and all(set(text) <= set("0123456789abcdef") for text in stored), stored
