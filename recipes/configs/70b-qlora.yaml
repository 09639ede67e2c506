# Adapts a 70B model whose weights stay in 4 bits, with finetune.py and the qlora extra. Add --data.train.
# Planned to fit on one GPU of 80 GB, or with --config_file accelerate_configs/fsdp.yaml on 2 of 48 GB or 8 of 24 GB, and
# untried there: `toolkit plan` checks your own. The rate is customary, not tuned.
# The model's licence is Qwen's own. For another of this size, change the name.
model: {name: Qwen/Qwen2.5-72B-Instruct, quantize: nf4}
lora: {rank: 16, export: adapter}
data: {seq_len: 2048}
batch_size: 16
micro_batch_size: 1
precision: bf16
activation_checkpointing: true
optim: {lr: 1e-4}
export: {dtype: bf16}
