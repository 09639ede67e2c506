"""Run one comparison, or go on with it, and print its table."""

import argparse
from pathlib import Path

import transformers

from benchmarks.comparisons import arithmetic, classifier, language

COMPARISONS = {
    "pruning": language.pruning,
    "teacher": language.teacher,
    "unlabelled": classifier.unlabelled,
    "hidden": classifier.hidden,
    "on-policy": arithmetic.on_policy,
}
NEEDS = {
    "pruning": "wikitext2-valid.txt",
    "teacher": "wikitext2-valid.txt",
    "unlabelled": "sst2.tsv",
    "hidden": "sst2.tsv",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=COMPARISONS)
    parser.add_argument("--data", type=Path, help="the folder with wikitext2-valid.txt, gsm8k.jsonl and sst2.tsv")
    parser.add_argument("--work", type=Path, default=Path("runs/comparisons"), help="where the runs are kept")
    given = parser.parse_args()
    if (file := NEEDS.get(given.name)) and not (given.data and (given.data / file).is_file()):
        parser.error(f"name the folder that has {file}: make compare-{given.name} DATA=DIR")
    transformers.logging.disable_progress_bar()
    COMPARISONS[given.name](given.data, given.work.resolve())


if __name__ == "__main__":
    main()
