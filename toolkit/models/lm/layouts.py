"""The shortcuts of a causal model on its layout: whole, with its rows in slices, or cut into stages."""

from dataclasses import replace
from typing import Any

from toolkit.core.runner import Runner, StandIn
from toolkit.distributed.cuts import refuse_use
from toolkit.errors import UsageError
from toolkit.model_info import is_staged
from toolkit.models.lm.checks import choose_decoder
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.experts import choose_experts
from toolkit.models.lm.packing import Packing
from toolkit.models.lm.plain import PlainDecoder, name_of
from toolkit.models.lm.rotary import depends_on_length
from toolkit.models.lm.slice_checks import choose_slices


def choose_for_layout(
    runner: Runner, chunked: bool, packed: bool, training: bool, is_trained: bool
) -> tuple[Decoder | PlainDecoder, dict[str, str]]:
    """And lines for the summary. A frozen model whose rows cannot be sliced runs them whole."""
    model = runner.model
    checked = StandIn(runner) if is_staged(model) else runner
    experts = choose_experts(checked)
    decoder, about = choose_decoder(checked, chunked, packed, training)
    if not isinstance(decoder, Decoder):
        return decoder, {"fast path": about}
    if is_staged(model):
        if decoder.packing is Packing.APART:
            raise _refusal("pipeline", model, "it needs packed documents", about)
        _adopt_kernels(model, checked.model)
        vars(model)["save_pretrained"] = refuse_use  # It would write one stage, as if that were the model.
        decoder = replace(decoder, one_call=True)
    if runner.context.size > 1:
        reason = "its rotary frequencies depend on the row's length"
        if not depends_on_length(model):
            decoder, reason = choose_slices(checked, decoder)
        if reason and is_trained:
            raise _refusal("context", model, reason, about)
        about += (
            f"\nrows are not sliced: {reason}" if reason else f"\neach row's tokens in {runner.context.size} slices"
        )
        if not reason and decoder.head is None:
            about += ", but every process gets all the logits"
    return decoder, {"fast path": about, **experts}


def _adopt_kernels(model: Any, checked: Any) -> None:
    if (attention := checked.config._attn_implementation) != model.config._attn_implementation:
        model.set_attn_implementation(attention)
    experts = checked.config.get_text_config()._experts_implementation
    if experts != model.config.get_text_config()._experts_implementation:
        model.set_experts_implementation(experts)


def _refusal(way: str, model: Any, reason: str, about: str) -> UsageError:
    packing = about.splitlines()[1]
    return UsageError(
        f"--parallel.{way} does not work with {name_of(model)}: {reason}. It runs with: {packing}. Use "
        "FSDP2 alone, with accelerate_configs/fsdp.yaml."
    )
