# A small chat model on your conversations or instructions. Add --data.train.
# For LoRA, add --lora.rank 16 --optim.lr 5e-4.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
precision: auto
batch_size: 8
optim: {lr: 1e-4}
