# For classify.py: a sixth of the layers of a classifier that you have trained, so 2 of 12. Add --teacher.name, and
# --data.train with any rows that have no label.
student: {size: 0.167, prune: depth}
precision: auto
batch_size: 32
optim: {lr: 3e-4}
