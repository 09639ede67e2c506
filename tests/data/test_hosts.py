"""One process of a job hashes the data and asks the Hub, with real ranks on two pretended hosts."""

import json
import shutil
import sys
from pathlib import Path

import datasets
import pytest

from tests.data.mock_hub import serving
from tests.recipes.support import CHATML, save_model, write_lines
from tests.support import ROOT, finish, free_port, kill_tree, prose, start

pytestmark = pytest.mark.matrix

METRIC = """
import datasets
import evaluate

class Agree(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("int64"), "references": datasets.Value("int64")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"agreement": float(predictions == references)}
"""


def _on_hosts(part, folder, **variables):
    job = {"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    script = ROOT / "tests/data/on_hosts.py"
    ranks = [
        start(sys.executable, script, part, cwd=folder, RANK=str(rank), LOCAL_RANK=str(rank), **job, **variables)
        for rank in range(4)
    ]
    try:
        for rank in ranks:
            finish(rank, timeout=180)
    finally:
        for rank in ranks:
            if rank.poll() is None:
                kill_tree(rank)
    found = [json.loads((folder / f"found-{rank}.json").read_text()) for rank in range(4)]
    return {name: [own.get(name) for own in found] for name in {name for own in found for name in own}}


def _results(ranks):
    return [own["result"] for own in ranks if own]


def _texts(seed=0):
    return [{"text": f"{n} {prose(30, f'{seed} {n}')}"} for n in range(60)]


def test_of_four_ranks_one_asks_the_hub(tmp_path):
    hub = tmp_path / "hub"
    model = save_model(hub / "model")
    for name in ("texts", "streamed", "files", "agree"):
        (hub / name).mkdir()
    for seed, name in enumerate(("texts", "streamed", "files")):
        write_lines(hub / name / "train.jsonl", _texts(seed))
    (hub / "agree/agree.py").write_text(METRIC)
    with serving(hub) as (address, requests):
        # Relative, so that each working folder has caches of its own.
        caches = {"HF_HOME": "hf", "HF_MODULES_CACHE": "hf/modules", "HF_HUB_CACHE": "hf/hub"}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        access = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"}
        found = _on_hosts("hub", tmp_path, **access, **caches, **quiet)

    (alone,) = _results(found["alone"])
    weights = float(sum(parameter.detach().double().sum() for parameter in model.parameters()))
    assert alone[:3] == [pytest.approx(weights), CHATML, ["agreement"]]
    assert _results(found["shared"]) == _results(found["local"]) == [alone] * 4

    def asked(owner, name):
        return sum(f"/{owner}/{name}" in path for path, _ in requests)

    def ranks(owner, name):
        return {token[-1:] for path, token in requests if f"/{owner}/{name}" in path}

    for name in ("model", "texts", "streamed"):
        assert ranks("shared", name) == {"0"}, name
    assert ranks("local", "streamed") == {"0"}
    for name in ("model", "files", "agree"):  # The requests of `datasets` vary by one from run to run.
        assert 0 < asked("shared", name) == asked("alone", name), name
    for name in ("model", "texts", "files", "agree"):
        assert "1" not in ranks("local", name), name
    for name in ("model", "files", "agree"):
        assert asked("local", name) <= 2 * asked("alone", name), name
    # Either rank of host b may take each load, and `datasets` lists a repository once in each process that loads it.
    loads = [path for path, _ in requests if path.endswith("/texts")]
    assert loads.count("/api/datasets/local/texts") == 2 * loads.count("/api/datasets/alone/texts") > 0
    assert asked("local", "texts/resolve") <= 2 * asked("alone", "texts/resolve")
    for host in "ab":
        assert list((tmp_path / host / "hf/hub").rglob("model.safetensors"))
        assert list((tmp_path / host / "hf/datasets").rglob("*.arrow"))
    assert len(set(_results(found["typo"]))) == 1 and "typo/absent cannot be loaded" in found["typo"][3]["result"]
    assert asked("typo", "absent") == asked("alone", "absent")


def test_one_rank_hashes_and_another_copy_is_refused_by_name(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    for folder in ("corpus", "fewer"):
        (a / folder).mkdir(parents=True)
        for number in range(2):
            (a / folder / f"{number}.txt").write_text(prose(500, number))
    text = prose(40_000).replace("ö", "o")
    for name in ("longer.txt", "edited.txt", "edited-unseen.txt"):
        (a / name).write_text(name + text)
    datasets.Dataset.from_list(_texts()).save_to_disk(a / "saved")
    datasets.Dataset.from_list(_texts(1)).save_to_disk(a / "saved-edited")
    shutil.copytree(a, b)
    (b / "longer.txt").write_text(f"longer.txt{text}.")
    _edit(b / "edited.txt", len(text) - 100)
    _edit(b / "edited-unseen.txt", 8000)  # Between two of the sampled blocks.
    (b / "fewer/1.txt").unlink()
    shutil.rmtree(b / "saved-edited")
    datasets.Dataset.from_list([*_texts(1)[:-1], {"text": "other"}]).save_to_disk(b / "saved-edited")

    found = _on_hosts("files", tmp_path)

    def hashed(name):
        return [own["hashed"] for own in found[name]]

    for name, what in (("shared", ["0.txt", "1.txt"]), ("saved", ["rows"]), ("object", ["rows"]), ("large", ["large"])):
        assert sorted(hashed(name)) == [[], [], [], what] and (name == "large" or hashed(name)[0] == what), name
        assert all(
            result == found[name][0]["result"] and not isinstance(result, str) for result in _results(found[name])
        )
    for name, like in (("local", "shared"), ("local again", "shared"), ("local saved", "saved")):
        assert _results(found[name]) == _results(found[like])
    assert hashed("local")[1] == [] and any(hashed("local")[2:])  # Who builds the other host's cache checks it all.
    assert hashed("local again") == [["0.txt", "1.txt"], [], [], []]

    for name in ("longer.txt", "edited.txt", "edited-unseen.txt", "fewer", "saved-edited"):
        file = "fewer/1.txt" if name == "fewer" else name
        refusal = f"on b differs from rank 0 on a in --data.train: {file}. Give every node the same files."
        assert _results(found[name])[2:] == [f"Rank 2 {refusal}", f"Rank 3 {refusal}"]
        assert isinstance(found[name][1]["result"], list)
        assert any(hashed(name)[2:]) == (name == "edited-unseen.txt")

    assert _results(found["after"]) == [found["after"][0]["result"]] * 4 != _results(found["before"]) * 4
    assert [isinstance(result, list) for name in ("last alone", "unmet") for result in _results(found[name])] == [
        True
    ] * 3
    assert _results(found["left"]) == [1, 2, 3]


def _edit(path: Path, place: int):
    content = bytearray(path.read_bytes())
    content[place] = ord("#")
    path.write_bytes(content)
