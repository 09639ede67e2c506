# Several machines, each GPU with the whole model. Launch on every node, adding its --machine_rank and node 0's
# --main_process_ip; slurm.sh does that for you. The output folder must be shared.
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # Over all nodes.
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
