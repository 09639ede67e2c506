"""The generation settings that a model brings along: override them, fit them to the targets, and show them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import transformers

from toolkit.console import log, plural
from toolkit.errors import UsageError

_NOT_SHOWN = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_USUAL = transformers.GenerationConfig._get_default_generation_params() | {"max_length": None}


class Targets(NamedTuple):
    """What an encoder-decoder should write. Lengths are in tokens, the end token included."""

    shortest: int | None
    """None where every target is cut."""
    longest: int
    sample: Sequence[tuple[list[int], list[int]]]
    """Inputs with their targets."""


def override_generation(model: Any, overrides: Mapping[str, Any]) -> None:
    """The names are kept in `model.given_generation`, so that nothing else changes those settings."""
    model.given_generation = set(overrides)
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


def stop_ids(generation: Any) -> list[int]:
    stops = generation.eos_token_id
    return list(stops) if isinstance(stops, list) else [] if stops is None else [stops]


def set_special_tokens(model: Any, tokenizer: Any, end: int) -> None:
    """Make an encoder-decoder stop at `end`. One that was put together from two models may name no tokens at all."""
    config, generation = model.config, model.generation_config
    if end not in (stops := stop_ids(generation)):
        generation.eos_token_id = [*stops, end] if stops else end
    if "decoder" not in config.sub_configs or not hasattr(config, "decoder_start_token_id"):
        return
    starts = (generation.decoder_start_token_id, tokenizer.cls_token_id, tokenizer.bos_token_id, end)
    usual = {"decoder_start_token_id": starts, "pad_token_id": (tokenizer.pad_token_id, end)}
    for name, choices in usual.items():
        token = next(each for each in (getattr(config, name, None), *choices) if each is not None)
        setattr(config, name, token)
        if getattr(generation, name) is None:
            setattr(generation, name, token)


def set_beams(model: Any, beams: int | None) -> None:
    """None keeps the model's own."""
    generation, given = model.generation_config, getattr(model, "given_generation", set[str]())
    if beams and "num_beams" in given and generation.num_beams != beams:
        raise UsageError("--generate.beams and --model.overrides.num_beams differ. Drop one of them.")
    generation.num_beams = beams or generation.num_beams
    for name in ("length_penalty", "early_stopping") if (generation.num_beams or 1) == 1 else ():
        if name in given and getattr(generation, name) is not None:
            raise UsageError(f"--model.overrides.{name} has no effect with one beam. Add --generate.beams, or drop it.")
        setattr(generation, name, None)  # transformers refuses to save it without beams.


def most_new_tokens(generation: Any) -> int | None:
    """Of an encoder-decoder, whose lengths also count the token that decoding starts from."""
    return generation.max_new_tokens or (generation.max_length - 1 if generation.max_length else None)


def fit_to_targets(model: Any, targets: Targets, enough: int) -> None:
    """Drop the inherited settings under which the model could not write its targets.

    It gets room for `enough` tokens, unless it has a limit of its own that the targets keep to.
    """
    generation, given = model.generation_config, getattr(model, "given_generation", set[str]())
    before = copy.copy(generation)

    def drop(name: str, reason: str) -> None:
        setattr(generation, name, None)
        log.warning(
            "The model's %s of %s is dropped, since %s. To keep it, give it as --model.overrides.%s.",
            *(name, getattr(before, name), reason, name),
        )

    for name, at_the_end in (("min_length", 0), ("min_new_tokens", 1)):
        least = getattr(generation, name)
        if least and name not in given and targets.shortest and targets.shortest < least + at_the_end:
            drop(name, f"a target has only {plural(targets.shortest, 'token')}")
    if not given & {"max_length", "max_new_tokens"}:
        if (most := most_new_tokens(generation)) and most < targets.longest:
            drop(
                "max_new_tokens" if generation.max_new_tokens else "max_length",
                f"a target has {targets.longest:,} tokens",
            )
            most = None
        if not most:  # transformers would stop after 20.
            least = max(generation.min_length or 0, generation.min_new_tokens or 0)
            generation.max_new_tokens, generation.max_length = None, max(enough, least) + 1
    for name, rules_out in _CONSTRAINTS.items():
        value = getattr(generation, name)
        if name in given or value in (None, []) or (value == 0 and name.endswith("_size")):
            continue
        number = sum(rules_out(value, *pair) for pair in targets.sample)
        share = f"it rules out {number:,} of {plural(len(targets.sample), 'target')} that were tried"
        if 2 * number > len(targets.sample):
            drop(name, share)
        elif number:
            log.info("The model's %s is kept, though %s. --model.overrides.%s null drops it.", name, share, name)
    generation._from_model_config = False


def _grams(ids: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(ids[offset:] for offset in range(size)), strict=False))


# Whether a setting's value makes a target impossible to generate from its input.
_CONSTRAINTS: dict[str, Callable[[Any, list[int], list[int]], bool]] = {
    "forced_bos_token_id": lambda first, _, target: target[0] != first,
    "begin_suppress_tokens": lambda ids, _, target: target[0] in ids,
    "suppress_tokens": lambda ids, _, target: not set(ids).isdisjoint(target),
    "bad_words_ids": lambda words, _, target: any(tuple(word) in _grams(target[:-1], len(word)) for word in words),
    "no_repeat_ngram_size": lambda size, _, target: len(set(_grams(target, size))) < len(_grams(target, size)),
    "encoder_no_repeat_ngram_size": lambda size, inputs, target: bool(
        {*_grams(inputs, size)} & {*_grams(target, size)}
    ),
}
