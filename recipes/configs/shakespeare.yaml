# Tiny Shakespeare by bytes in seconds on a CPU, with the last tenth held out. Add --data.train.
model:
  tokenizer: bytes
  overrides: {hidden_size: 128, num_hidden_layers: 2}
data: {seq_len: 64, holdout: 0.1}
max_steps: 200
batch_size: 24
precision: auto
workers: 0
optim: {name: muon, lr: 0.01, weight_decay: 0.0}
schedule: {name: wsd, warmup_steps: 5, floor: 0.0, args: {decay_fraction: 0.7}}
