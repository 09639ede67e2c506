# For classify.py: two layers of a classifier that you have trained. Add --teacher.name, and --data.train with any rows
# that have no label.
student: {size: 0.167, prune: depth}
precision: auto
batch_size: 32
optim: {lr: 3e-4}
