"""The two halves of the harness's language model: texts to requests, and answers back to the harness.

A task's requests do not depend on the weights. So they are encoded once, and all ranks answer them in between.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_MAX_LENGTH
from lm_eval.models.utils import handle_stop_sequences, has_bos_prefix, normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from toolkit.errors import UsageError
from toolkit.harness.requests import Answer, Continuation, Prompt, Request
from toolkit.models.limits import positions
from toolkit.models.lm.plain import is_plain, name_of

_SEE_PADDING = ("min_length", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "forced_bos_token_id")


class Encoder(TemplateLM):
    """It tokenizes and cuts as `lm_eval --model hf` does, and returns requests in the place of answers."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        if tokenizer.eos_token_id is None:
            raise UsageError("--eval.tasks needs a tokenizer with an eos_token, as the harness does. Give it one.")
        self.model, self.tokenizer = model, tokenizer
        own = positions(model)
        if is_plain(model):
            self.max_length = own or DEFAULT_MAX_LENGTH
        else:
            length = resolve_max_length(model.config, tokenizer)
            self.max_length = min(length, own or length)
        self._prefix = tokenizer.decode(self.prefix_token_id)

    def encode(self, instance: Instance) -> list[Request]:
        return getattr(self, instance.request_type)([instance], disable_tqdm=True)[0]

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not has_bos_prefix(string, self._prefix)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options)

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[Any]:
        return [[self._continuation(context, targets)] for _, context, targets in requests]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Any]:
        def windows(text: str) -> list[Continuation]:
            pairs = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return [self._continuation(*make_disjoint_window(pair)) for pair in pairs]

        return [windows(*request.args) for request in requests]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Any]:
        return [[self._prompt(*request.args) for _ in range(request.repeats)] for request in requests]

    def _continuation(self, context: list[int], targets: list[int]) -> Continuation:
        if not (context and targets):
            raise UsageError("its prompt or its answer has no tokens. Check doc_to_text and doc_to_target.")
        if len(targets) > self.max_length:
            raise UsageError(
                f"an answer of {len(targets):,} tokens does not fit the model's {self.max_length:,} positions."
            )
        inputs = (context + targets)[:-1]
        return Continuation(_ids(inputs[-self.max_length :]), _ids(targets), is_cut=len(inputs) > self.max_length)

    def _prompt(self, text: str, arguments: dict[str, Any]) -> Prompt:
        if is_plain(self.model):
            raise UsageError(f"it generates text, which needs a transformers model, and not {name_of(self.model)}.")
        own = self.model.generation_config
        options: dict[str, Any] = dict(normalize_gen_kwargs(arguments, DEFAULT_MAX_GEN_TOKS))
        stops = handle_stop_sequences(options.pop("until"), eos=self.tokenizer.decode(self.eot_token_id))
        new_tokens, total = options.pop("max_gen_toks"), options.pop("max_length", None)
        if not 0 < new_tokens < self.max_length:
            raise UsageError(
                f"it generates {new_tokens:,} tokens, and the model has {self.max_length:,} positions for those and "
                "the prompt. Set generation_kwargs.max_gen_toks in a YAML of your own."
            )
        options = _checked(options, own)

        has_bos = has_bos_prefix(text, self.tokenizer.bos_token)
        whole = self.tok_encode(text, add_special_tokens=not has_bos)
        if not whole:
            raise UsageError("its prompt has no tokens. Check doc_to_text.")
        inputs = whole[-(self.max_length - new_tokens) :]
        # The harness gives `generate` a total length, and there a model's own max_new_tokens wins.
        new_tokens = own.max_new_tokens or (total - len(inputs) if total else new_tokens)
        new_tokens = max(1, min(new_tokens, self.max_length - len(inputs)))
        pads = not any(options.get(name, getattr(own, name, None)) for name in _SEE_PADDING)
        return Prompt(_ids(inputs), new_tokens, stops, options, pads, is_cut=len(inputs) < len(whole))


def _checked(options: dict[str, Any], own: Any) -> dict[str, Any]:
    """A task's options for `generate`, which would refuse a wrong one only at the first evaluation."""
    if unknown := options.keys() - vars(transformers.GenerationConfig()).keys():
        raise UsageError(f"its generation_kwargs have {min(unknown)}, which transformers' generate does not take.")
    if not options["do_sample"]:
        options.pop("temperature", None)
    elif not (options.get("temperature", 0) > 0 and 0 < options.get("top_p", 1) <= 1):
        raise UsageError("its generation_kwargs sample, which needs a temperature above 0, and a top_p up to 1.")
    return options | {"num_beams": options.get("num_beams") or own.num_beams or 1}


def _ids(tokens: list[int]) -> np.ndarray:
    return np.array(tokens, np.int32)


class Answered(LM):
    """Gives the harness the `answers` to each instance's `requests`, which are found by its `id`."""

    def __init__(self, requests: Mapping[int, list[Request]], answers: Mapping[Request, Answer]) -> None:
        super().__init__()
        self._requests, self._answers = requests, answers

    def _answers_to(self, instance: Instance) -> list[Any]:
        return [self._answers[request] for request in self._requests[id(instance)]]

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [tuple(self._answers_to(instance)[0]) for instance in requests]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [sum(window.log_prob for window in self._answers_to(instance)) for instance in requests]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """An instance comes once for each of its repeats."""
        repeats = {id(instance): iter(self._answers_to(instance)) for instance in requests}
        return [next(repeats[id(instance)]).text for instance in requests]
