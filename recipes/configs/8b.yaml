# Fine-tunes every weight of an 8B model, with finetune.py. Add --data.train, and launch with
# --config_file accelerate_configs/fsdp.yaml. Planned to fit on 4 or more GPUs of 80 GB, or 8 of 40 GB, and untried
# there: `toolkit plan` checks your own. The rate is customary, not tuned.
model: {name: Qwen/Qwen3-8B}
data: {seq_len: 4096}
batch_size: 64
micro_batch_size: 1
precision: bf16
activation_checkpointing: selective
optim: {lr: 1e-5}
export: {dtype: bf16}
