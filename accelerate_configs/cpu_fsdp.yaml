# Two CPU processes, each with half of the model: a rehearsal of fsdp.yaml on a laptop.
distributed_type: FSDP
gpu_ids: "-1,-1"  # Hides any GPU, so that the processes meet over gloo.
num_processes: 2
main_process_port: 0  # Any free port.
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # One shard unit per block.
  fsdp_reshard_after_forward: true
