"""Run in a mount namespace of its own: fills caches on a disk that is too small, and prints what each attempt says."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.data.damage import damage
from tests.recipes.support import save_model, write_lines
from tests.support import ROOT, prose
from toolkit import TrainConfig, UsageError
from toolkit.data import Chat, ChatConfig, Corpus, DataConfig, Examples
from toolkit.models import ModelConfig, TeacherConfig, load_tokenizer
from toolkit.tasks import TeacherCache

RELEASED = ROOT / "tests/released/0.1.0/stored"


def mount(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "disk"], check=True)


def corpus():
    found = Corpus(DataConfig(train="a.jsonl", cache_dir="disk/cache"))
    found.prepare(load_tokenizer(ModelConfig(tokenizer="bpe", overrides={"vocab_size": 300}), found))


def examples():
    config = ChatConfig(train="a.jsonl", cache_dir="disk/cache")
    Examples(config).prepare(Chat(load_tokenizer(ModelConfig("base")), config))


def teacher(model="base", text="short.txt"):
    tokenizer = load_tokenizer(ModelConfig(str(model)))
    data = Corpus(DataConfig(train=text, seq_len=16)).prepare(tokenizer)
    config = TeacherConfig(name=str(model), top_k=4, cache="disk/answers")
    TeacherCache(config, tokenizer, 1.0, TrainConfig(batch_size=64, max_steps=1)).attach(data)


def released():
    teacher(RELEASED / "base", RELEASED / "text.txt")


def outcome(action):
    try:
        action()
    except UsageError as error:
        return str(error)
    return "done"


if __name__ == "__main__":
    Path("disk").mkdir()
    save_model("base")
    Path("short.txt").write_text(prose(300))
    write_lines("a.jsonl", [{"text": prose(40, n), "prompt": f"{n}?", "completion": prose(9, n)} for n in range(60)])
    found = {}
    for action in (corpus, examples, teacher):
        mount("size=4k")
        found[action.__name__] = said = []
        while "done" not in said and len(said) < 99:  # One more page each time, so that every write has its turn.
            mount(f"remount,size={4 * (len(said) + 1)}k")
            said.append(outcome(action))
        mount("remount,size=9m")
        damage(max((path for path in Path("disk").rglob("*") if path.is_file()), key=lambda path: path.stat().st_size))
        mount("remount,ro")
        found[f"{action.__name__}, damaged and read-only"] = outcome(action)
    mount("size=9m")
    shutil.copytree(RELEASED / "teacher-cache", "disk/answers")
    mount("remount,ro")
    found["released, read-only"] = outcome(released)
    mount(f"remount,rw,size={shutil.disk_usage('disk').used}")
    found["released, full"] = outcome(released)
    Path("found.json").write_text(json.dumps(found))
