# Each run's command, which was stopped after step 2. `ends/` has the weights that it reaches unbroken.
bpe:
  recipe: pretrain
  flags: --data.train text.txt --data.seq_len 16 --model.overrides.vocab_size 280 --model.overrides.hidden_size 8 --model.overrides.intermediate_size
    8 --model.overrides.num_attention_heads 2 --model.overrides.num_hidden_layers 1 --sample.tokens 0 --precision auto --max_steps
    5 --batch_size 2 --optim.name sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/pretrain-6e2e515e
  validation loss: 5.4098896980285645
streamed bpe:
  recipe: pretrain
  flags: --data.train text.txt --data.streaming --data.shuffle_buffer 4 --data.seq_len 16 --model.overrides.vocab_size 280
    --model.overrides.hidden_size 8 --model.overrides.intermediate_size 8 --model.overrides.num_attention_heads 2 --model.overrides.num_hidden_layers
    1 --sample.tokens 0 --max_steps 5 --batch_size 2 --optim.name sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false
    --workers 0
  folder: runs/pretrain-5c4fa905
  validation loss: 5.468560218811035
holdout:
  recipe: classify
  flags: --model.name bert --data.train labelled.jsonl --eval.every 1 --checkpoint.best loss --max_steps 5 --batch_size 2
    --optim.name sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/classify-a05082d3
  validation loss: 0.6818369626998901
copies:
  recipe: classify
  flags: --model.name bert --data.train twice.jsonl --data.holdout 0.2 --max_steps 5 --batch_size 2 --optim.name sgd --optim.lr
    0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/classify-a47ba56d
  validation loss: 0.6368313878774643
summaries:
  recipe: seq2seq
  flags: --model.name t5 --data.train pairs.jsonl --data.holdout 0.2 --eval.every 2 --max_steps 5 --batch_size 2 --optim.name
    sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/seq2seq-c38d3824
  validation loss: 3.482325792312622
cut targets:
  recipe: seq2seq
  flags: --model.name t5 --data.train pairs.jsonl --data.target_len 2 --max_steps 5 --batch_size 2 --optim.name sgd --optim.lr
    0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/seq2seq-06080b27
  validation loss: 4.137670040130615
misread template:
  recipe: finetune
  flags: --model.name base --data.train reasoned.jsonl --data.chat_template thinking.jinja --max_steps 5 --batch_size 2 --optim.name
    sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/finetune-5603cda0
  validation loss: 5.079967498779297
spelt tokens:
  recipe: finetune
  flags: --model.name base --data.chat_template chatml.jinja --data.train spelt.jsonl --max_steps 5 --batch_size 2 --optim.name
    sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/finetune-e370ecf6
  validation loss: 5.075358867645264
lora on a base model:
  recipe: finetune
  flags: --model.name base --data.chat_template chatml.jinja --data.train chats.jsonl --lora.rank 2 --max_steps 5 --batch_size
    2 --optim.name sgd --optim.lr 0.3 --log.every 1 --log.tensorboard false --workers 0
  folder: runs/finetune-e257ca4c
  validation loss: 5.386238098144531
cached chats:
  recipe: distill
  flags: --teacher.name base --student.layers 1 --data.chat_template chatml.jinja --data.train chats.jsonl --teacher.top_k
    4 --teacher.cache chats-cache --max_steps 5 --batch_size 2 --optim.name sgd --optim.lr 0.3 --log.every 1 --log.tensorboard
    false --workers 0
  folder: runs/distill-2ffc230c
  validation loss: 4.927337169647217
cached spelt tokens:
  recipe: distill
  flags: --teacher.name base --student.layers 1 --data.chat_template chatml.jinja --data.train spelt.jsonl --teacher.top_k
    4 --teacher.cache spelt-cache --max_steps 5 --batch_size 2 --optim.name sgd --optim.lr 0.3 --log.every 1 --log.tensorboard
    false --workers 0
  folder: runs/distill-f72d4ec1
  validation loss: 5.0638108253479
