"""Which feature works on which layout. docs/guides/parallel.md prints this table."""

from collections.abc import Collection, Iterable
from enum import Enum

from toolkit.errors import UsageError

WAYS = {
    "fsdp": "FSDP2",
    "tensor": "--parallel.tensor",
    "context": "--parallel.context",
    "pipeline": "--parallel.pipeline",
}
"""Of dividing a model or a row. DDP divides neither, and takes every feature."""


class Feature(Enum):
    """Its name in a sentence, and the ways that refuse it."""

    LORA = "LoRA", "tensor"
    QUANTIZED = "a quantised model", "tensor pipeline"
    ADAFACTOR = "Adafactor", "fsdp tensor"
    OTHER_OPTIMIZER = "an optimizer from outside torch, transformers and the toolkit", "pipeline"
    PLAIN_MODULE = "a language model that is not from transformers", "tensor context pipeline"
    OTHER_TASK = "a task other than a causal language model's", "context pipeline"
    OWN_STEP = "DPO, or a loss or a prepare_step of your own", "pipeline"
    EXTRA_MODULE = "a live teacher, or another module beside the model", "pipeline"
    ROUTER_LOSS = "a router's loss, which pools all layers", "pipeline"
    LENGTH_DEPENDENT_ROPE = "dynamic or LongRoPE positions", "context"
    GENERATING = "--eval.metrics or --eval.tasks", "pipeline"
    ACTIVATION_DUMPS = "--monitor.dump_activations", "pipeline"
    OWN_LOOP = "an Engine without a Trainer", "pipeline"

    def __init__(self, label: str, ways: str) -> None:
        self.label, self.refused_by = label, ways.split()


_INSTEAD = {
    Feature.ADAFACTOR: (
        "It cannot update weights that FSDP2 or tensor parallel has split. "
        "Launch with accelerate_configs/ddp.yaml, or choose another --optim.name, such as adamw."
    ),
    Feature.OTHER_OPTIMIZER: "It might pool figures over all weights, and a stage has only some. Choose adamw or muon.",
    Feature.ROUTER_LOSS: "Use FSDP2, or train without it: --model.overrides.router_aux_loss_coef 0.",
    Feature.GENERATING: "Drop them here, and score the export with --eval.only on another layout.",
    Feature.ACTIVATION_DUMPS: "Drop it.",
}
_FSDP2 = "Use FSDP2 alone, with accelerate_configs/fsdp.yaml."


def require(ways: Collection[str], features: Iterable[Feature]) -> None:
    """Refuse the first feature that does not work with one of these ways."""
    for feature in features:
        for way in feature.refused_by:
            if way in ways:
                raise UsageError(f"{WAYS[way]} does not work with {feature.label}. {_INSTEAD.get(feature, _FSDP2)}")
