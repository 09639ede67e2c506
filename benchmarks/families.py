"""Which shortcuts each causal family of transformers takes, from a tiny model of each.

Every model's loss and gradients, on rows that share a prefix, are then held against each row alone.
"""

import argparse
import copy
import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from toolkit import Engine, UsageError
from toolkit.data import answer_row, collate_rows
from toolkit.models.lm.packing import Packing
from toolkit.tasks import CausalLM

SIZES = {
    "vocab_size vocab_size_per_layer_input": 128,
    "hidden_size d_model n_embd moe_intermediate_size shared_expert_intermediate_size": 64,
    "intermediate_size ffn_dim decoder_ffn_dim ffn_hidden_size word_embed_proj_dim intermediate_size_mlp": 64,
    "num_hidden_layers decoder_layers num_attention_heads decoder_attention_heads num_key_value_heads": 4,
    "head_dim v_head_dim kv_lora_rank q_lora_rank": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id": 1,
    "is_decoder": True,
}
# Where a family's default config lacks what its published models have.
OWN_FIELDS: dict[str, dict[str, Any]] = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8, "n_groups": 1},
}
LARGEST, TOLERANCE = 20e6, 2e-3  # Parameters; and the relative error of a loss or of the gradients.
WAYS = {
    Packing.FLAT: "End to end",
    Packing.JOINED: "End to end",
    Packing.MASKED: "In their rows, under a mask",
    Packing.APART: "A row for each document",
}
TEXTS = [[*range(2, 30), *range(start, start + length)] for start, length in ((40, 5), (60, 12), (80, 9))]


def tiny(family: str) -> Any:
    """Without dropout or a router's loss, which turn sharing off in any family."""
    usual = transformers.AutoConfig.for_model(family)
    known = usual.to_dict().keys() | usual.attribute_map.keys()
    fields: dict[str, Any] = {name: size for names, size in SIZES.items() for name in names.split() if name in known}
    fields |= {name: 0.0 for name in known if "drop" in name and isinstance(getattr(usual, name), float)}
    fields |= {name: 0.0 for name in known if name.endswith("aux_loss_coef")}
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None)
    config = transformers.AutoConfig.for_model(family, **fields | OWN_FIELDS.get(family, {}))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > LARGEST:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def loss_and_gradients(model: Any, loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)
    return loss.detach(), torch.cat([each.flatten() for each in gradients])


def each_alone(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    logits = [model(input_ids=torch.tensor([text[:-1]]), use_cache=False).logits[0] for text in TEXTS]
    targets = torch.tensor([token for text in TEXTS for token in text[1:]])
    return loss_and_gradients(model, F.cross_entropy(torch.cat(logits), targets))


@torch.no_grad()
def ignores_what_follows(model: Any) -> bool:
    short, long = (model(input_ids=torch.tensor([TEXTS[0][:size]]), use_cache=False).logits[0, :9] for size in (9, 30))
    return bool((short - long).norm() < 1e-4 * short.norm())


def path_of(family: str) -> tuple[str, ...]:
    model = expected = None
    with suppress(Exception):  # These sizes do not suit it, or it needs another library.
        model = tiny(family)
        expected = each_alone(copy.deepcopy(model))
    if expected is None:
        return ("Not tried",)
    task = CausalLM()
    try:
        task.setup(Engine(model, torch.optim.SGD(model.parameters()), precision="fp32"))
    except UsageError:
        return ("Refused",)
    loss, _ = task.loss(model, collate_rows([answer_row(text[:1], text[1:]) for text in TEXTS]))
    errors = [
        (own - right).norm() / right.norm()
        for own, right in zip(loss_and_gradients(model, loss), expected, strict=True)
    ]
    decoder = task.decoders[model]
    if not torch.equal(each_alone(model)[1], each_alone(model)[1]):
        return ("Its training is random, so there is nothing to compare with",)
    if not max(errors) < TOLERANCE:
        return ("WRONG",) if ignores_what_follows(model) else ("Its own logits change with a row's length",)
    prefix = "Once" if decoder.shares(True) else "Once in evaluation" if decoder.shares(False) else "For each row"
    return WAYS[decoder.packing], prefix, "Chunked" if decoder.head else "Full logits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), help="Default: all.")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    paths = defaultdict(list)
    for family in parser.parse_args().families:
        paths[path := path_of(family)].append(family)
        print(family, *path, sep=": ", file=sys.stderr)
    print(f"transformers {transformers.__version__}\n| Documents | A shared prefix runs | Head | Families |")
    for path, families in sorted(paths.items(), key=lambda item: (len(item[0]) == 1, -len(item[1]))):
        print("|", " | ".join([*path, "", ""][:3]), f"| {len(families)}: {', '.join(families)} |")
    if ("WRONG",) in paths:
        sys.exit("Some families' losses or gradients differ from those of each row alone.")


if __name__ == "__main__":
    main()
