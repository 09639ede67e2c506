"""Two runs that fill one teacher cache at once."""

from pathlib import Path

from tests.recipes.support import QUICK, save_model
from tests.support import prose
from toolkit.models import teacher_cache

FLAGS = (
    "--model.name model --teacher.name model --teacher.top_k 4 --teacher.cache cache --data.train short.txt "
    f"--data.holdout 0 --data.seq_len 32 --batch_size 4 --max_steps 1 {QUICK}"
)


def _files():
    return {path: (path.stat().st_ino, path.read_bytes()) for path in Path("cache").rglob("*") if path.is_file()}


def test_a_slower_run_replaces_nothing_and_only_a_short_part_is_written_again(recipe, monkeypatch):
    monkeypatch.setattr(teacher_cache, "PART_TARGETS", 400)
    Path("short.txt").write_text(prose(300))
    save_model("model")
    save, of_the_other = teacher_cache._save, {}

    def overtaken(path, values):
        if path.name == "part-000001.npy":
            monkeypatch.setattr(teacher_cache, "_save", save)
            assert recipe(f"{FLAGS} --output_dir quick", "distill") == 0
            of_the_other.update(_files())
        save(path, values)

    monkeypatch.setattr(teacher_cache, "_save", overtaken)
    assert recipe(f"{FLAGS} --output_dir slow", "distill") == 0
    assert _files() == of_the_other and not list(Path("cache").rglob(".*"))

    short = Path("cache/train/part-000002.npy")
    short.write_bytes(short.read_bytes()[:200])
    assert recipe(f"{FLAGS} --output_dir again", "distill") == 0
    now = _files()
    assert now.pop(short)[1] == of_the_other.pop(short)[1] and now == of_the_other
