"""Tiny models of many families, and a loss that shares no code with the toolkit."""

import peft
import torch
import torch.nn.functional as F
import transformers

from tests.recipes.support import QUICK, save_model, write_lines

ANSWERS = {"red?": "rose", "blue?": "the sea", "green?": "grass", "a long question?": "no"}
CHATS = (
    "--model.name base --data.train chats.jsonl --data.validation chats.jsonl --eval.each_epoch false "
    f"--batch_size 4 --precision fp32 {QUICK}"
)
LORA = f"{CHATS} --lora.rank 4 --optim.lr 0.02 --max_steps 3"
END = 258

_DENSE = {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": None}
_HEADS = {**_DENSE, "head_dim": 8}
_SPARSE = {**_HEADS, "num_experts_per_tok": 2}
_QWEN_MOE = {**_SPARSE, "num_experts": 4, "moe_intermediate_size": 16}
_DEEPSEEK = {
    **_DENSE,
    **{"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
}
_WINDOWS = {**_HEADS, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {"bos_token_id": None, "resid_pdrop": 0.0},
    "gpt_neox": _DENSE,
    "gptj": {"rotary_dim": 4, "bos_token_id": None},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {},
    "falcon": {"bos_token_id": None},
    "phi": _DENSE,
    "phi3": _DENSE,
    "mistral": _HEADS,
    "qwen2": _DENSE,
    "qwen3": _HEADS,
    "gemma": _HEADS,
    "gemma2": _WINDOWS,
    "gemma3_text": _WINDOWS,
    "cohere": _DENSE,
    "cohere2": _WINDOWS,
    "granite": _DENSE,
    "olmo2": _DENSE,
    "olmo3": {**_DENSE, "layer_types": _WINDOWS["layer_types"]},
    "smollm3": _DENSE,
    "stablelm": _DENSE,
    "starcoder2": _DENSE,
    "glm4": _HEADS,
    "lfm2": {**_DENSE, "layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 16},
    "jamba": {**_DENSE, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mixtral": {**_SPARSE, "num_local_experts": 4},
    "qwen2_moe": {**_QWEN_MOE, "shared_expert_intermediate_size": 16},
    "qwen3_moe": _QWEN_MOE,
    "olmoe": {**_DENSE, "num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {**_DENSE, "num_local_experts": 4},
    "granitemoehybrid": {
        **_DENSE,
        **{"num_local_experts": 4, "shared_intermediate_size": 16, "layer_types": ["mamba", "attention"]},
        **{"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16},
    },
    "phimoe": {**_DENSE, "num_local_experts": 4},
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": {**_SPARSE, "n_routed_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {**_SPARSE, "num_local_experts": 4},
    "llama4_text": {**_HEADS, "num_local_experts": 4, "intermediate_size_mlp": 48},
}


def prepare(family="llama", alike=False, folder="base", **fields):
    """A base model and chats.jsonl. With `alike`, the turn's end is one of 20 tokens that have the same rows."""
    write_lines("chats.jsonl", [{"prompt": question, "completion": answer} for question, answer in ANSWERS.items()])
    model = save_model(folder, family, noise=0.05, **{**FAMILIES[family], **fields})
    if alike:
        with torch.no_grad():
            for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
                layer.weight[[*range(200, 218), 257]] = layer.weight[END].clone()
        model.save_pretrained(folder)
    return model


def load(folder, form="merged"):
    auto = peft.AutoPeftModelForCausalLM if form == "adapter" else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder)


def prompt_ids(tokenizer, question):
    return tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]


@torch.no_grad()
def answer_loss(model, folder):
    """The mean loss of the answers, each conversation alone."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    for question, answer in ANSWERS.items():
        prompt = prompt_ids(tokenizer, question)
        ids = torch.tensor(prompt + tokenizer(answer + "<|im_end|>")["input_ids"])
        logits = model.eval()(ids[None], use_cache=False).logits[0, len(prompt) - 1 : -1]
        losses.append(F.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()
