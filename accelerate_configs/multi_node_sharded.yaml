# Several machines, with the weights, gradients and optimizer state shared out over all their GPUs (FSDP2). For a model
# that does not fit on one node. Weights cross the network in every pass, so it needs fast links. Launch as
# multi_node.yaml says. Over slow links, give the recipe --parallel.pipeline with the number of nodes: each node then
# shards its own run of blocks, and only their states cross the network.
distributed_type: FSDP
num_machines: 2
num_processes: 16  # Over all nodes.
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # One shard unit per block.
  fsdp_reshard_after_forward: true
