"""Fit a model's generation settings to the targets that it learns to write."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedModel

from toolkit.console import log, plural
from toolkit.data.vocabulary import Tokenizer
from toolkit.loaded_info import loaded_info

LEAST_GENERATED = 128
"""Tokens that a generated text has room for, however short the targets."""


class Targets(NamedTuple):
    """What an encoder-decoder should write. Lengths are in tokens, the end token included."""

    shortest: int | None
    """None where every target is cut."""
    longest: int
    sample: Sequence[tuple[list[int], list[int]]]
    """Inputs with their targets."""


def stop_ids(generation: GenerationConfig) -> list[int]:
    stops = generation.eos_token_id
    if stops is None:
        return []
    return list(stops) if isinstance(stops, list) else [stops]


def add_stop(generation: GenerationConfig, end: int) -> None:
    if end not in (stops := stop_ids(generation)):
        generation.eos_token_id = [*stops, end] if stops else end
        generation._from_model_config = False


def set_special_tokens(model: PreTrainedModel, tokenizer: Tokenizer, end: int) -> None:
    """Make an encoder-decoder stop at `end`. One that was put together from two models may name no tokens at all."""
    config, generation = model.config, model.generation_config
    add_stop(generation, end)
    if "decoder" not in config.sub_configs or not hasattr(config, "decoder_start_token_id"):
        return
    starts = (generation.decoder_start_token_id, tokenizer.cls_token_id, tokenizer.bos_token_id, end)
    usual = {"decoder_start_token_id": starts, "pad_token_id": (tokenizer.pad_token_id, end)}
    for name, choices in usual.items():
        token = next(each for each in (getattr(config, name, None), *choices) if each is not None)
        setattr(config, name, token)
        if getattr(generation, name) is None:
            setattr(generation, name, token)


def most_new_tokens(generation: GenerationConfig) -> int | None:
    """Of an encoder-decoder, whose lengths also count the token that decoding starts from."""
    return generation.max_new_tokens or (generation.max_length - 1 if generation.max_length else None)


def fit_to_targets(model: PreTrainedModel, targets: Targets, enough: int) -> None:
    """Drop the inherited settings under which the model could not write its targets.

    It gets room for `enough` tokens, unless it has a limit of its own that the targets keep to.
    """
    generation, given = model.generation_config, loaded_info(model).given_generation
    before = copy.copy(generation)

    def drop(name: str, reason: str) -> None:
        setattr(generation, name, None)
        log.warning(
            "The model's %s of %s is dropped, since %s. To keep it, give it as --model.overrides.%s.",
            name,
            getattr(before, name),
            reason,
            name,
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
