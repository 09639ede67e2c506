# Two layers of DistilGPT2, taught by all six. Add --data.train.
# To run the teacher only once, add --teacher.top_k 64 --teacher.cache DIR.
teacher: {name: distilbert/distilgpt2}
student: {layers: 2}
data: {seq_len: 256}
precision: auto
tune_allocator: true
batch_size: 4
optim: {lr: 3e-4}
