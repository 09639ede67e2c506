# The GPUs of one machine, each with the whole model. The fastest layout while the model fits.
distributed_type: MULTI_GPU
num_processes: 8  # One per GPU; --num_processes overrides it.
main_process_port: 0  # Any free port.
mixed_precision: bf16
