# A 1.1B-parameter Llama on 21B tokens, for 8 GPUs of 80 GB. Add --data.train, and launch with
# --config_file accelerate_configs/fsdp.yaml. Untried on 8 GPUs and at full length; the rates are customary, not tuned.
model:
  tokenizer: openai-community/gpt2
  overrides:
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    vocab_size: 50304
data: {seq_len: 2048}
max_steps: 20000
batch_size: 512
micro_batch_size: 8
precision: bf16
compile: true
optim: {lr: 4e-4, weight_decay: 0.1, args: {betas: [0.9, 0.95]}}
schedule: {name: wsd, warmup_steps: 1000, floor: 0.0}
loss: {z_loss: 1e-5}
guard: {spikes: true}
eval: {every: 1000}
checkpoint: {every: 500}
