# A 30M-parameter Llama from scratch, for one GPU. Add --data.train.
model:
  tokenizer: bpe
  overrides: {hidden_size: 512, num_hidden_layers: 8, num_attention_heads: 8, vocab_size: 8192}
data: {seq_len: 1024}
batch_size: 64
micro_batch_size: 16
precision: auto
optim: {name: muon, lr: 3e-3, weight_decay: 0.1}
schedule: {name: wsd, warmup_fraction: 0.02, floor: 0.0}
guard: {spikes: true}
eval: {every: 500}
checkpoint: {every: 500}
