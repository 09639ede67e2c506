# Several machines: the model is sharded within a node and replicated across nodes, so only gradients cross the
# network. The model must fit on one node; if not, use multi_node_sharded.yaml. Launch as multi_node.yaml says.
distributed_type: FSDP
num_machines: 2
num_processes: 16  # Over all nodes.
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
parallelism_config:
  parallelism_config_dp_replicate_size: auto  # One replica for each node. A number is kept, on any number of nodes.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP  # One shard unit per block.
  fsdp_reshard_after_forward: true
