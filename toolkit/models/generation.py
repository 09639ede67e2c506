"""The generation settings that a model brings along: override them, and show them."""

from collections.abc import Mapping
from typing import Any

import transformers

from toolkit.errors import UsageError
from toolkit.loaded_info import loaded_info

_NOT_SHOWN = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_USUAL = transformers.GenerationConfig._get_default_generation_params() | {"max_length": None}


def override_generation(model: Any, overrides: Mapping[str, Any]) -> None:
    if not model.can_generate():
        if names := [name for name in overrides if not hasattr(model.config, name)]:
            raise UsageError(
                f"--model.overrides.{names[0]} is for generating text, which this model does not. Drop it."
            )
        return
    generation = model.generation_config
    for name, value in overrides.items():
        _refuse_other_type(name, value)
    for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if total in overrides and new not in overrides:
            setattr(generation, new, None)  # It would win.
    if overrides:
        # Its penalties must be floats, and a flag of 2 gives a whole number.
        generation.update(**dict(overrides) | {name: float(overrides[name]) for name in _floats(overrides)})
        generation._from_model_config = False
    if not generation.do_sample and (idle := [name for name in _SAMPLING if overrides.get(name) is not None]):
        raise UsageError(
            f"--model.overrides.{idle[0]} has no effect without --model.overrides.do_sample true. Add that."
        )


def _floats(overrides: Mapping[str, Any]) -> list[str]:
    return [name for name, value in overrides.items() if value is not None and isinstance(_USUAL.get(name), float)]


def _refuse_other_type(name: str, value: Any) -> None:
    """transformers would fail on it only at the first evaluation."""
    if name.endswith(("_length", "_new_tokens", "_token_id")):
        wanted: type | None = list if name == "eos_token_id" and isinstance(value, list) else int
    elif name.endswith(("suppress_tokens", "_ids")):
        wanted = list
    else:
        wanted = None if _USUAL.get(name) is None else type(_USUAL[name])
    if value is None or wanted is None or (name, value) == ("early_stopping", "never"):
        return
    if type(value) is not wanted and (type(value), wanted) != (int, float):
        kinds = {bool: "true or false", int: "a whole number", float: "a number", list: "a list", str: "text"}
        raise UsageError(f"--model.overrides.{name} must be {kinds[wanted]}, not {value!r}.")


def describe_generation(model: Any) -> dict[str, str]:
    """A line for the summary, where the model does not generate as transformers does by default."""
    generation = getattr(model, "generation_config", None)
    shown = [
        f"{name} {str(value)[:60]}"
        for name, value in sorted(generation.to_diff_dict().items() if generation else ())
        if not name.startswith(("_", "transformers_", "output_"))
        and name not in _NOT_SHOWN
        and value not in (None, _USUAL.get(name))
    ]
    return {"generation": ", ".join(shown)} if shown else {}


def set_beams(model: Any, beams: int | None) -> None:
    """None keeps the model's own."""
    generation, given = model.generation_config, loaded_info(model).given_generation
    if beams and "num_beams" in given and generation.num_beams != beams:
        raise UsageError("--generate.beams and --model.overrides.num_beams differ. Drop one of them.")
    generation.num_beams = beams or generation.num_beams
    if (generation.num_beams or 1) > 1:
        return
    for name in ("length_penalty", "early_stopping"):
        if name in given and getattr(generation, name) is not None:
            raise UsageError(f"--model.overrides.{name} has no effect with one beam. Add --generate.beams, or drop it.")
        setattr(generation, name, None)  # transformers refuses to save it without beams.
