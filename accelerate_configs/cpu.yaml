# One process on the CPU, using all its cores.
distributed_type: "NO"
use_cpu: true
num_processes: 1
mixed_precision: "no"
