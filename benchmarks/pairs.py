"""Preference pairs, made by a rule from GSM8K or DialogSum."""

import json
import re
from itertools import pairwise
from pathlib import Path


def write_pairs(source: Path, path: Path, count: int) -> None:
    records = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()[: count + 1]]
    lines = []
    for record, following in pairwise(records):
        if "dialogue" in record:  # A dialogue's own summary is better than the next one's.
            texts = f"Summarize this dialogue.\n\n{record['dialogue']}", record["summary"], following["summary"]
        else:  # A solution is better without the calculator's notes, such as <<3*4=12>>.
            plain = re.sub(r"<<.*?>>", "", record["answer"])
            texts = record["question"], plain, following["answer"] if plain == record["answer"] else record["answer"]
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        pair = {
            name: [{"role": role, "content": text}] for (name, role), text in zip(roles.items(), texts, strict=True)
        }
        lines.append(json.dumps(pair) + "\n")
    path.write_text("".join(lines), encoding="utf-8")
