"""Preparing short conversations, against TRL; and how evenly the planner deals GSM8K's rows to ranks."""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import figure, run


def write_conversations(questions: Path, path: Path, count: int) -> None:
    """A question of one sentence and an answer of two, drawn from the sentences of GSM8K's questions."""
    lines, rng = questions.read_text(encoding="utf-8").splitlines(), random.Random(0)
    sentences = [each.strip(" .") + "." for line in lines for each in json.loads(line)["question"].split(". ")]
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            user, assistant = rng.choice(sentences), " ".join(rng.choices(sentences, k=2))
            messages = [{"role": "user", "content": user}, {"role": "assistant", "content": assistant}]
            file.write(json.dumps({"messages": messages}) + "\n")


def toolkit_seconds(path: Path, model: str, cache: str) -> float:
    from toolkit.data import Chat, ChatConfig, Examples
    from toolkit.models import ModelConfig, load_tokenizer

    tokenizer, config = load_tokenizer(ModelConfig(model)), ChatConfig(train=str(path), cache_dir=cache)
    began = time.perf_counter()
    Examples(config).prepare(Chat(tokenizer, config))
    return time.perf_counter() - began


def trl_seconds(path: Path, model: str, cache: str) -> float:
    """On all cores. As prompts and completions, so that it too finds the answers."""
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    weights = transformers.AutoModelForCausalLM.from_pretrained(model)
    settings = trl.SFTConfig(cache, dataset_num_proc=os.cpu_count(), use_cpu=True, bf16=False, report_to=[])
    began = time.perf_counter()
    turns = [json.loads(line)["messages"] for line in path.read_text(encoding="utf-8").splitlines()]
    rows = datasets.Dataset.from_list([{"prompt": each[:1], "completion": each[1:]} for each in turns])
    trl.SFTTrainer(weights, settings, train_dataset=rows, processing_class=tokenizer)
    return time.perf_counter() - began


def balance(questions: Path, model: str, cache: str) -> None:
    from toolkit.data import Chat, ChatConfig, Examples
    from toolkit.loader.costs import Costing
    from toolkit.loader.planner import Budget, MicroBatchPlanner
    from toolkit.models import ModelConfig, load_tokenizer

    config, rng = ChatConfig(train=str(questions), cache_dir=cache, holdout=0), random.Random(0)
    rows = Examples(config).prepare(Chat(load_tokenizer(ModelConfig(model)), config)).train
    lengths = [len(rows[index]["input_ids"]) for index in range(len(rows))]
    for ranks in (8, 64):
        steps = [rng.sample(range(len(rows)), 4 * ranks) for _ in range(40)]
        for name, regroups in (("in order", False), ("by cost", True)):
            planner, ratios = MicroBatchPlanner(ranks, Budget(), Costing.PACKED, regroups), []
            for step in steps:
                sizes = rows.sizes(step) if regroups else None
                shares = (planner.plan(rank, len(step), sizes)[0][0] for rank in range(ranks))
                tokens = [sum(lengths[step[place]] for place in share) for share in shares]
                ratios.append(max(tokens) / statistics.fmean(tokens))
            print(f"{ranks} ranks of 4 rows, {name}: the fullest has {statistics.fmean(ratios):.3f} of the mean")


SIDES = {"toolkit": toolkit_seconds, "TRL": trl_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="gsm8k.jsonl")
    parser.add_argument("--count", type=int, default=200_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="One with a chat template.")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M", help="One without, for the ranks.")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.side:
            print("seconds", SIDES[args.side[0]](Path(args.side[1]), args.model, folder))
            return
        balance(args.questions, args.base, folder)
        write_conversations(args.questions, path := Path(folder, "conversations.jsonl"), args.count)
        for side in SIDES:
            done = run([__file__, *sys.argv[1:], "--side", side, path])
            print(f"{side}: {figure(done.output, 'seconds'):.1f} s for {args.count:,}, peak {done.peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
