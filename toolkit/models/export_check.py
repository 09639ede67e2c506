"""Compare an export, loaded from its files, with the model that it should be."""

import json
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from toolkit import seeds
from toolkit.console import log
from toolkit.core.runner import evaluating
from toolkit.data.hub import Repository
from toolkit.models import quantization
from toolkit.models.lm import attention as by_document
from toolkit.models.lm.probes import MODEL_ERRORS
from toolkit.models.portable import changed_fields
from toolkit.models.streamed import blocks, same

TOLERANCE = 5e-4
"""How far fp32 outputs may differ, as a share of their size. Rounding explains about a hundredth of it."""
_ROUNDING_MARGIN = 4  # Times what bf16 does to the export's own outputs.
_SET_BY_EXPORT = {"dtype", "tie_word_embeddings", "architectures", "transformers_version", "_name_or_path"}
_ROWS, _LENGTH = 3, 16
_TEXT = "Hello, world!  It's 2048;\n\tnaïve 猫 x_y"


class WrongExport(Exception):
    """How an export differs from the trained model."""


class Probe(NamedTuple):
    """What a model gave for a few rows of tokens."""

    rows: Tensor
    outputs: Tensor
    is_fp32: bool
    attention: str | None
    """The implementation that computes what this model's did: sdpa leaves out some caps that the others apply."""


def probe(model: Any, dtype: torch.dtype = torch.float32) -> Probe | None:
    """Run a model whose run has the precision `dtype`. None for one that needs more than tokens."""
    if model.main_input_name != "input_ids":
        return None
    attention = model.config._attn_implementation
    has_fp32_weights = all(each.dtype == torch.float32 for each in model.parameters() if each.is_floating_point())
    is_cast = dtype != torch.float32 and (not has_fp32_weights or "flash" in attention)
    try:
        rows = _rows(model)
        with torch.autocast(model.device.type, dtype) if is_cast else nullcontext():
            outputs = _outputs(model, rows)
    except MODEL_ERRORS as error:
        log.info("The model does not run on tokens alone (%s), so its export is checked by its tensors.", error)
        return None
    rounds = model.device.type == "cuda" and torch.get_float32_matmul_precision() != "highest"
    is_fp32 = has_fp32_weights and not is_cast and not rounds
    return Probe(rows, outputs, is_fp32, None if attention in ("sdpa", by_document.NAME) else "eager")


def compare_outputs(model: Any, expected: Probe) -> None:
    """`model` is in fp32, and may be left in bf16."""
    found = _outputs_like(model, expected)
    error, allowed = _distance(found, expected.outputs), TOLERANCE
    if error > allowed and not expected.is_fp32:
        rounded = _outputs(model.to(torch.bfloat16), expected.rows)[:, : found.shape[1]]
        allowed += _ROUNDING_MARGIN * _distance(rounded, found)
    if error > allowed:
        raise WrongExport(f"its outputs are off by {error:.2%}, where rounding explains {allowed:.2%}")


def outputs_off_by(model: Any, expected: Probe) -> float:
    return _distance(_outputs_like(model, expected), expected.outputs)


def compare_names(found: Collection[str], expected: Collection[str]) -> None:
    if lost := sorted(set(expected) - set(found)):
        raise WrongExport(f"it has no place for {lost[0]}")
    if unknown := sorted(set(found) - set(expected)):
        raise WrongExport(f"it needs {unknown[0]}, which the checkpoint lacks")


def compare_tensors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """`found` may have more: other names of tied weights, or an adapter's base."""
    for name, tensor in expected.items():
        if name not in found:
            raise WrongExport(f"it lacks {name}")
        if not same(found[name], tensor):
            has_nan = any(tensor[block].isnan().any() for block in blocks(tensor.shape))
            fault = "is not finite" if has_nan else "has other values"
            raise WrongExport(f"its {name} {fault}")


def compare_frozen(found: Any, live: Any) -> None:
    """The base that an export is made from, against the one that adapters were trained on, in that one's precision."""
    base = {name.replace(".base_layer", ""): parameter for name, parameter in found.named_parameters()}
    frozen = [(name, each) for name, each in live.named_parameters() if not each.requires_grad]
    plain = [(name.replace(".base_layer", ""), each) for name, each in frozen if each.is_floating_point()]
    for name, weight in chain(plain, quantization.unpacked_weights(live)):
        if not (name in base and same(weight, base[name])):
            raise WrongExport(f"the run's frozen {name} is not that of the base's files")


def compare_config(found: Any, expected: Any, dtype: torch.dtype) -> None:
    if found.dtype != dtype:
        raise WrongExport("its config has another dtype")
    if changed := set(changed_fields(found.to_dict(), expected.to_dict())) - _SET_BY_EXPORT:
        raise WrongExport(f"its config has another {min(changed)}")


def compare_tokenizer(folder: Path, trained: bytes, trusted: bool) -> None:
    """`trained` is the tokenizer.json of the run."""
    expected = Tokenizer.from_buffer(trained)
    expected.no_truncation()
    expected.no_padding()
    found = Repository(str(folder), trusted=trusted).tokenizer()
    has_ids = found.get_vocab().items() >= expected.get_vocab().items()
    texts = [_TEXT, *(f"a{token.content} b" for token in list(expected.get_added_tokens_decoder().values())[:8])]
    options = {"split_special_tokens": False, "verbose": False}
    if has_ids and all(found(text, **options)["input_ids"] == expected.encode(text).ids for text in texts):
        return
    named = json.loads((folder / "tokenizer_config.json").read_bytes())["tokenizer_class"]
    if type(found) is getattr(transformers, named, None):
        raise WrongExport("its tokenizer gives other ids")
    log.warning(  # No file of the export can prevent it.
        "For this architecture, AutoTokenizer takes %s, which gives other ids than the run's tokenizer. Load the "
        "export's with transformers.%s.from_pretrained.",
        type(found).__name__,
        named,
    )


def _rows(model: Any) -> Tensor:
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or 0
    length = min(_LENGTH, max(1, limit - 2)) if limit > 0 else _LENGTH  # RoBERTa's first two are for padding.
    size = min(1000, model.get_input_embeddings().weight.shape[0])
    marks = [value for name, value in vars(model.config).items() if name.endswith(("_token_id", "_token_index"))]
    plain = torch.tensor([token for token in range(size) if token not in marks])
    rows = plain[torch.randint(len(plain), (_ROWS, length), generator=torch.Generator().manual_seed(0))]
    if model.config.is_encoder_decoder and isinstance(end := getattr(config, "eos_token_id", None), int):
        rows[:, -1] = end  # BART classifies by it.
    return rows


def _outputs_like(model: Any, expected: Probe) -> Tensor:
    if expected.attention and model.config._attn_implementation != expected.attention:
        model.set_attn_implementation(expected.attention)
    found = _outputs(model, expected.rows)[:, : expected.outputs.shape[1]]
    if found.shape != expected.outputs.shape:
        raise WrongExport(f"its outputs have the shape {tuple(found.shape)}, and not {tuple(expected.outputs.shape)}")
    return found


def _outputs(model: Any, rows: Tensor) -> Tensor:
    """A vector for each position, or for each row of a classifier."""
    outputs = []
    with evaluating(model), seeds.seeded(0, model.device), torch.compiler.set_stance("force_eager"):
        # Each call reads all of a streamed model. A classifier without a padding token takes one row at a time.
        for ids in rows.to(model.device).split(len(rows) if model.can_generate() else 1):
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = ids
            options = {"use_cache": False} if model.can_generate() else {}
            output = model(**inputs, **options)
            outputs.append((output.logits if hasattr(output, "logits") else output[0]).flatten(0, -2))
    return torch.cat(outputs).float().cpu().nan_to_num().clamp(-1e4, 1e4)


def _distance(found: Tensor, expected: Tensor) -> float:
    """At the median position: where two experts nearly tie, rounding alone may change a few positions a lot."""
    is_wide = expected.shape[1] > 16  # Then what all logits share, near -100 in GPT-2, must not hide a fault.
    size = (expected - expected.mean(dim=1, keepdim=True) if is_wide else expected).norm(dim=1).mean().clamp(min=1e-2)
    return float((found - expected).norm(dim=1).median() / size)
