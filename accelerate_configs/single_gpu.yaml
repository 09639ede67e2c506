# One GPU. On one older than Ampere, add --precision fp16.
distributed_type: "NO"
num_processes: 1
mixed_precision: bf16
