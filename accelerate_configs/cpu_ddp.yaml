# Two CPU processes, each with the whole model: a rehearsal of ddp.yaml on a laptop.
distributed_type: MULTI_GPU  # MULTI_CPU would start only one process.
gpu_ids: "-1,-1"  # Hides any GPU, so that the processes meet over gloo.
num_processes: 2
main_process_port: 0  # Any free port.
mixed_precision: "no"
