# SmolLM2-135M pruned to 0.8 by importance, and taught by the whole. Add --data.train.
# To run the teacher only once, add --teacher.top_k 64 --teacher.cache DIR.
teacher: {name: HuggingFaceTB/SmolLM2-135M}
student: {size: 0.8}
data: {seq_len: 256}
precision: auto
tune_allocator: true
batch_size: 4
optim: {lr: 3e-4}
