# The GPUs of one machine, sharing out the weights, gradients and optimizer state (FSDP2).
distributed_type: FSDP
num_processes: 8  # One per GPU; --num_processes overrides it.
main_process_port: 0  # Any free port.
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # One shard unit per block.
  fsdp_reshard_after_forward: true  # false is faster, and keeps the gathered weights until the backward pass.
