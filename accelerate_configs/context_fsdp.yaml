# The GPUs of one machine, for rows that are too long for one: they divide each row's tokens, and share out the weights.
distributed_type: FSDP
num_processes: 8  # One per GPU; --num_processes overrides it.
main_process_port: 0  # Any free port.
mixed_precision: bf16
parallelism_config:
  parallelism_config_cp_size: 8  # GPUs for each row; the recipe's --parallel.context overrides it.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # One shard unit per block.
  fsdp_reshard_after_forward: true
