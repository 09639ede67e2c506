"""Building the token cache against the tokenizer's own batch speed, and the cost of seeking in the row order."""

import argparse
import json
import random
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

from measure import figure, run

DOCUMENT = 4000  # Characters in each JSON line.


def shuffles(text: Path, repeats: int) -> Iterator[str]:
    """The words in a new order each time. Plain copies would be found, and a holdout of them refused."""
    words, rng = text.read_text(encoding="utf-8").split(" "), random.Random(0)
    for _ in range(repeats):
        rng.shuffle(words)
        yield " ".join(words)


def documents(text: Path, repeats: int) -> Iterator[str]:
    for content in shuffles(text, repeats):
        yield from (content[at : at + DOCUMENT] for at in range(0, len(content), DOCUMENT))


def timed(role: str, path: Path, tokenizer_name: str, text: Path) -> float:
    """Runs in a process of its own. Returns megabytes of text per second."""
    from toolkit.data import Corpus, DataConfig
    from toolkit.models import ModelConfig, load_tokenizer

    tokenizer, repeats = load_tokenizer(ModelConfig(tokenizer=tokenizer_name)), int(path.stem)
    texts = list(documents(text, repeats)) if role == "tokenizer" else []
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        for at in range(0, len(texts), 1000):  # Text that is already in memory, and ids that are thrown away.
            [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts[at : at + 1000])]
        if role == "toolkit":
            Corpus(DataConfig(train=path, cache_dir=cache)).prepare(tokenizer)
        return repeats * text.stat().st_size / 1e6 / (time.perf_counter() - began)


def seeking() -> None:
    from toolkit.loader.order import Epochs

    order = Epochs(10**9, seed=0, shuffle=True)
    for step in (10, 1_000_000):
        cursor = {"epoch": 0, "offset": step * 512}
        seconds = min(timeit.repeat(lambda: order.take(cursor, 512, step), number=20, repeat=20)) / 20  # noqa: B023
        print(f"512 rows of a billion at step {step:,}: {seconds * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A text file, whose words are shuffled and repeated up to each size.")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--role", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        print("speed", timed(args.role[0], Path(args.role[1]), args.tokenizer, args.text))
        return

    def measure(role: str, path: Path) -> tuple[float, float]:
        done = run([__file__, *sys.argv[1:], "--role", role, path])
        return figure(done.output, "speed"), done.peak_gb

    for megabytes in args.megabytes:
        for suffix in ("jsonl", "txt"):
            with tempfile.TemporaryDirectory() as folder:
                repeats = round(megabytes * 1e6 / args.text.stat().st_size)
                with (path := Path(folder, f"{repeats}.{suffix}")).open("w", encoding="utf-8") as file:
                    if suffix == "txt":
                        file.writelines(shuffles(args.text, repeats))
                    else:
                        file.writelines(json.dumps({"text": text}) + "\n" for text in documents(args.text, repeats))
                peer = measure("tokenizer", Path(str(min(repeats, round(5e7 / args.text.stat().st_size)))))[0]
                speed, peak = measure("toolkit", path)
            print(
                f"{megabytes} MB of .{suffix}: {speed:.1f} MB/s, {speed / peer:.2f} of the tokenizer's {peer:.1f}",
                end="",
            )
            print(f"; {megabytes / speed:.0f} s, peak {peak:.2f} GB", flush=True)
    seeking()


if __name__ == "__main__":
    main()
