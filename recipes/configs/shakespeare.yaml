# Tiny Shakespeare by bytes in seconds on a CPU, with the last tenth held out. Add --data.train.
model:
  tokenizer: bytes
  overrides:
    hidden_size: 96
    intermediate_size: 192
    num_hidden_layers: 2
    tie_word_embeddings: false
    initializer_range: 0.04
    rope_parameters: {rope_type: default, rope_theta: 200}
data: {seq_len: 64, holdout: 0.1}
max_steps: 210
batch_size: 20
precision: auto
workers: 0
optim: {name: muon, lr: 0.013, weight_decay: 0.0, max_grad_norm: 0, args: {momentum: 0.85, adamw_lr: 0.03}}
schedule: {name: wsd, warmup_steps: 5, floor: 0.0, args: {decay_fraction: 0.7}}
