# T5 as a summariser. Add --data.train. To translate, change the prefix and add --eval.metrics bleu.
model: {name: google-t5/t5-small}
data: {prefix: "summarize: "}
precision: auto
batch_size: 8
optim: {lr: 5e-4}
