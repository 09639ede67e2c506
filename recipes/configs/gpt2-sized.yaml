# A 124M-parameter Llama on 2.6B tokens, for 8 GPUs of 40 GB or more. Add --data.train, and launch with
# --config_file accelerate_configs/ddp.yaml. Untried on 8 GPUs and at full length; the rates are customary, not tuned.
model:
  tokenizer: openai-community/gpt2
  # The vocabulary is padded to a multiple of 128, which a GPU multiplies faster.
  overrides: {hidden_size: 768, num_hidden_layers: 12, num_attention_heads: 12, vocab_size: 50304}
data: {seq_len: 1024}
max_steps: 5000
batch_size: 512
micro_batch_size: 32
precision: bf16
compile: true
optim: {lr: 6e-4, weight_decay: 0.1, args: {betas: [0.9, 0.95]}}
schedule: {name: wsd, warmup_steps: 250, floor: 0.0}
guard: {spikes: true}
eval: {every: 500}
checkpoint: {every: 500}
