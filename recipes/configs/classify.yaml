# DistilBERT on your labelled texts. Add --data.train.
model: {name: distilbert/distilbert-base-uncased}
precision: auto
batch_size: 32
optim: {lr: 5e-5}
