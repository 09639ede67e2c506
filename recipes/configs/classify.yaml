# DistilBERT on your labelled texts. Add --data.train.
model: {name: distilbert/distilbert-base-uncased}
data: {seq_len: 128}
precision: auto
batch_size: 32
optim: {lr: 5e-5}
