"""Fill a tmpfs, or make it read-only, under each library that writes. It needs a mount namespace of its own."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from tests.checkpoint.stores import run
from tests.support import contents, flat, prose, saved_steps, trainer
from toolkit import TrainingError, UsageError
from toolkit.data.config import DataConfig
from toolkit.data.text.corpus import Corpus
from toolkit.models import Export, ModelConfig, load_tokenizer
from toolkit.models.export_folder import export_checkpoint

WORDS = {"full": "the disk is full.* Make room", "read-only": "read-only.* writable"}


def mounted(path):
    Path(path).mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", path], check=True)
    return Path(path)


@contextmanager
def failing(kind, disk, left=0):
    """A full disk has `left` bytes left."""
    if kind == "read-only":
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    else:
        with suppress(OSError), (disk / "filler").open("wb") as file:
            file.write(bytes(shutil.disk_usage(disk).free - left))
    yield
    subprocess.run(["mount", "-o", "remount,rw", disk], check=True)
    (disk / "filler").unlink(missing_ok=True)


def saving(kind, left, unbroken):
    """The room that is left decides which library meets the error."""
    folder = Path(f"saving-{kind}-{left}")
    disk = mounted(folder / "checkpoints")
    with ExitStack() as stack, pytest.raises(TrainingError, match=WORDS[kind]):
        fail = partial(stack.enter_context, failing(kind, disk, left))
        run(folder, at={3: fail}, **{"checkpoint.background": False})
    assert saved_steps(folder) == [0, 2]
    with failing(kind, disk, left), pytest.raises(TrainingError, match=WORDS[kind]):
        run(folder)
    assert torch.equal(flat(run(folder).model), unbroken)


def downloading(kind, unbroken):
    folder, far = Path(f"downloading-{kind}"), Path(f"far-{kind}").resolve()
    run(folder, str(far), stop_after=5)
    shutil.rmtree(folder / "checkpoints")
    with failing(kind, mounted(folder / "checkpoints")), pytest.raises(TrainingError, match=WORDS[kind]):
        run(folder, str(far))
    assert torch.equal(flat(run(folder, str(far)).model), unbroken)


def checkpoint_to_export():
    config = transformers.LlamaConfig(
        vocab_size=300, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model, rows = transformers.LlamaForCausalLM(config), [{"ids": torch.arange(8)}] * 4
    settings = {"max_steps": 1, "output_dir": "exported"}
    trainer(settings, model, lambda model, batch: model(batch["ids"]).logits.mean(), rows, hooks=[Export()]).fit()
    return Path("exported/checkpoints/step-00000001")


def exporting(kind, left, checkpoint):
    disk = mounted(f"export-{kind}-{left}")
    with failing(kind, disk, left), pytest.raises(TrainingError, match=WORDS[kind]):
        export_checkpoint(checkpoint, disk / "model")
    assert not contents(disk)


def tokenizing(kind):
    disk = mounted(f"cache-{kind}/tokenizers")
    Path("text.txt").write_text(prose(500))
    corpus = Corpus(DataConfig(train=["text.txt"], cache_dir=f"cache-{kind}"))
    with failing(kind, disk), pytest.raises(UsageError, match=WORDS[kind]):
        load_tokenizer(ModelConfig(tokenizer="bpe"), corpus)
    assert len(load_tokenizer(ModelConfig(tokenizer="bpe"), corpus)) > 257


if __name__ == "__main__":
    weights, checkpoint = flat(run(None).model), checkpoint_to_export()
    for kind, left in [("read-only", 0), ("full", 0), ("full", 16_384), ("full", 28_672)]:
        saving(kind, left, weights)
        exporting(kind, left, checkpoint)
    for kind in WORDS:
        downloading(kind, weights)
        tokenizing(kind)
    print("All cases passed")
