"""No process of a sharded job holds the whole model, from its start to its export."""

import json
import sys

import pytest

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, finish, start_launcher

pytestmark = [pytest.mark.soak, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
RANKS = 4
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 26, "num_attention_heads": 16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a base of 1.5 GB."""
    folder = tmp_path_factory.mktemp("large")
    save_model(folder / "base", vocab_size=32_000, tie_word_embeddings=True, **SIZES)
    write_lines(folder / "rows.jsonl", [{"prompt": "a" * length, "completion": "b"} for length in range(1, 9)])
    return folder


def growth(folder, recipe, flags):
    """The most that any rank grew in each phase, as a share of the base. A rank that doubles the base is ended."""
    size = (folder / "base/model.safetensors").stat().st_size
    script = [ROOT / "tests/scripts/peak_memory.py", folder, 2 * size // 2**20, ROOT / f"recipes/{recipe}.py"]
    flags = f"{flags} --data.train rows.jsonl --data.holdout 0 --batch_size {RANKS} --max_steps 2 {QUICK}"
    launch = start_launcher("cpu_fsdp", "--num_processes", RANKS, *script, *flags.split(), cwd=folder, fresh=True)
    finish(launch, timeout=1200)
    peaks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    shares = {phase: round(max(each[phase] for each in peaks) / size, 3) for phase in peaks[0]}
    print(recipe, flags, shares)
    return shares


def test_lora_never_takes_half_the_model(folder):
    flags = "--model.name base --lora.rank 8 --precision fp32 --output_dir lora"
    for launch in (f"{flags} --stop_after 1", flags):
        assert max(growth(folder, "finetune", launch).values()) < 0.5
    assert (folder / "lora/model/config.json").exists()


@pytest.mark.parametrize("start", ["", "--model.from_scratch"])
def test_loading_resuming_and_exporting_add_at_most_a_quarter(folder, start):
    flags = f"--model.name base {start} --precision fp32 --output_dir full{len(start)}"
    first, second = growth(folder, "finetune", f"{flags} --stop_after 1"), growth(folder, "finetune", flags)
    weights, with_moments = 1 / RANKS, 3 / RANKS
    assert max(first["loading"], second["loading"]) < weights + 0.25
    assert max(second["resuming"], second["exporting"]) < with_moments + 0.25


def test_a_student_is_cut_without_the_whole_teacher(folder):
    shares = growth(folder, "distill", "--teacher.name base --student.layers 2 --precision fp32 --output_dir cut")
    student, teacher = ((folder / name / "model.safetensors").stat().st_size for name in ("cut/model", "base"))
    assert shares["loading"] < (1 + student / teacher) / RANKS + 0.25
