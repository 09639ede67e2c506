"""BigBird takes full attention for an input that is too short for its blocks, and by itself never goes back."""

from typing import Any


def choose_for_each_input(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "set_attention_type") and hasattr(module, "_pad_to_block_size"):
            module.register_forward_pre_hook(_choose, with_kwargs=True)


def _choose(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    inputs = next(
        each for each in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if each is not None
    )
    config = module.config
    is_short = inputs.shape[1] <= (5 + 2 * config.num_random_blocks) * config.block_size
    module.set_attention_type("original_full" if is_short or config.is_decoder else config.attention_type)
