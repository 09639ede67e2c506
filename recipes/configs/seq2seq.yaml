# T5 as a summariser. Add --data.train. To translate, change the prefix and add --eval.metrics bleu.
model: {name: google-t5/t5-small}
data: {prefix: "summarize: ", seq_len: 512, target_len: 96}
precision: auto
batch_size: 8
optim: {lr: 5e-4}
