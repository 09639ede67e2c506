# toolkit config format 1
output_dir: runs/seq2seq-77661119
max_steps: 5
epochs: null
max_tokens: null
steps_per_epoch: null
stop_after: 2
time_limit: null
batch_size: 2
micro_batch_size: null
micro_batch_tokens: null
dry_run: false
seed: 0
shuffle: true
skip_batches: ""
workers: 0
precision: fp32
compile: false
activation_checkpointing: false
deterministic: false
tune_allocator: false
optim:
  name: null
  lr: 0.003
  weight_decay: null
  max_grad_norm: 1.0
  args:
    eps: 0.001
schedule:
  name: linear
  warmup_steps: null
  warmup_fraction: 0.05
  floor: 0.0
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
  rollbacks: 3
eval:
  every: 0
  each_epoch: true
  at_start: false
  micro_batch_size: null
  max_rows: null
  patience: 0
  only: false
  metrics:
  - rouge
log:
  every: 1
  tensorboard: false
  trackers: []
  project: null
  name: null
checkpoint:
  every: 1000
  minutes: 30.0
  at_start: false
  keep: 3
  milestones: 0
  milestone_weights_only: false
  best: rougeL
  best_mode: null
  export: null
  background: true
  upload: null
  resume: null
  weights_only: false
  restart_data: false
export:
  dtype: fp32
parallel:
  tensor: 1
  context: 1
  pipeline: 1
  schedule: "1f1b"
  timeout: 30.0
preview: 0
prepare: false
monitor:
  speed: false
  health: false
  memory: false
  profile: ""
  dump_batches: 0
  dump_activations: []
  gc_every: 0
alerts:
  quiet_minutes: 15.0
  stall_minutes: 0.0
model:
  name: t5
  from_scratch: false
  overrides: {}
  tokenizer: null
  quantize: null
  revision: null
  trust_remote_code: false
  attention: null
data:
  text_column: null
  prompt_column: null
  completion_column: null
  messages_column: null
  chosen_column: null
  rejected_column: null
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
  holdout: 0.2
  seq_len: 0
  streaming: false
  shuffle_buffer: 10000
  cache_dir: null
  target_len: 0
  prefix: ""
  source_lang: null
  target_lang: null
teacher:
  name: null
  revision: null
  trust_remote_code: false
  quantize: null
  shard: true
  top_k: null
  cache: null
kd:
  weight: 0.5
  ce_weight: 0.5
  temperature: 1.0
  divergence: forward_kl
  beta: 0.5
  on_policy: 0.0
  max_new_tokens: null
  hidden_weight: 0.0
loss:
  label_smoothing: 0.0
  z_loss: 0.0
  chunked: true
  packed: true
generate:
  beams: null
sample:
  prompts: null
  tokens: 100
  temperature: 0.8
  each_eval: false
