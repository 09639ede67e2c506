"""The settings that a recipe with benchmarks adds to its `eval` section."""

from dataclasses import dataclass

from toolkit.core.config import EvalConfig
from toolkit.settings import setting


@dataclass
class BenchmarkEvalConfig(EvalConfig):
    """When to evaluate, on how many rows, and on which benchmarks."""

    tasks: list[str] = setting(list, neutral=True)
    """Tasks or groups of lm-evaluation-harness, by name or by a YAML's path, to score at every evaluation."""
    num_fewshot: int | None = setting(None, minimum=0, neutral=True)
    """Solved examples in each prompt of those tasks. Unset: as many as each task asks for."""
    apply_chat_template: bool = setting(False, neutral=True)
    """Put the prompts of those tasks in the tokenizer's chat template, with each solved example as a turn."""
