# toolkit config format 1
output_dir: lora
max_steps: 5
epochs: null
steps_per_epoch: null
stop_after: 2
time_limit: null
batch_size: 2
micro_batch_size: null
dry_run: false
seed: 0
shuffle: true
skip_batches: ''
workers: 0
precision: fp32
compile: false
activation_checkpointing: false
deterministic: false
tune_allocator: false
optim:
  name: sgd
  lr: 0.3
  weight_decay: null
  max_grad_norm: 1.0
  args:
    momentum: 0.9
schedule:
  name: cosine
  warmup_steps: null
  warmup_fraction: 0.05
  floor: 0.1
  args: {}
beta2:
  init: null
  c: 0.0
ramp:
  start: null
  increment: 1
  every: 1
guard:
  spikes: false
  sigmas: 6.0
  patience: 10
  rollbacks: 0
eval:
  every: 0
  each_epoch: true
  micro_batch_size: null
  max_rows: null
  patience: 0
  only: false
log:
  every: 1
  tensorboard: false
  trackers: []
  project: null
checkpoint:
  every: 1000
  minutes: 30.0
  at_start: false
  keep: 3
  milestones: 0
  milestone_weights_only: false
  best: null
  best_mode: null
  export: null
  background: true
  upload: null
  resume: null
  weights_only: false
  restart_data: false
parallel:
  tensor: 1
  pipeline: 1
  timeout: 30.0
preview: 0
prepare: false
monitor:
  speed: false
  health: false
  memory: false
  profile: ''
  dump_batches: 0
  dump_activations: []
  gc_every: 0
alerts:
  quiet_minutes: 15.0
  stall_minutes: 0.0
model:
  name: base
  from_scratch: false
  overrides: {}
  tokenizer: null
  attention: null
lora:
  rank: 2
  alpha: null
  dropout: 0.0
  targets: []
  export: merged
data:
  text_column: null
  prompt_column: null
  completion_column: null
  messages_column: null
  label_column: null
  pair_column: null
  columns: []
  encoding: utf-8
  documents: file
  quoted: null
  skip_broken: false
  special_tokens: false
  token_dtype: null
  config: null
  split: null
  train: pairs.jsonl
  validation: null
  test: null
  holdout: null
  seq_len: 16
  streaming: false
  shuffle_buffer: 10000
  cache_dir: null
  train_on: assistant
  chat_template: null
loss:
  label_smoothing: 0.0
  z_loss: 0.0
  chunked: true
  packed: true
sample:
  prompts: null
  tokens: 0
  temperature: 0.8
  each_eval: false
