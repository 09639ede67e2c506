8-bit state:
  flags: --model.name base --data.train text.txt --data.seq_len 16 --sample.tokens 0 --optim.name adamw8bit --batch_size 2
    --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/pretrain-be31b249
  last record:
    eval/validation/accuracy: 0.09523809523809523
    eval/validation/bits_per_byte: 7.911112783882991
    eval/validation/loss: 5.222443580627441
    eval/validation/perplexity: 185.38659614434357
    step: 5
    train/accuracy: 0.0
    train/beta2: 0.999
    train/bits_per_byte: 7.999905087559407
    train/grad_norm: 1.3924735983342114
    train/loss: 5.545111179351807
    train/loss_avg: 5.545111179351807
    train/lr: 0.0005578270575938212
    train/perplexity: 255.98315875159156
    train/skipped: 0
    train/tokens: 160
  recipe: pretrain
best:
  flags: --model.name bert --data.train labelled.jsonl --eval.every 1 --checkpoint.best loss --batch_size 2 --optim.lr 0.003
    --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/classify-865775f4
  last record:
    eval/validation/accuracy: 0.5
    eval/validation/f1: 0.0
    eval/validation/loss: 0.6938368082046509
    step: 5
    train/accuracy: 1.0
    train/beta2: 0.999
    train/grad_norm: 0.8225523363222543
    train/loss: 0.6829582452774048
    train/loss_avg: 0.6829582452774048
    train/lr: 0.0005999999999999998
    train/skipped: 0
    train/tokens: 167
  recipe: classify
bpe:
  flags: --data.train text.txt --data.seq_len 16 --sample.tokens 0 --model.overrides.vocab_size 280 --model.overrides.hidden_size
    8 --model.overrides.intermediate_size 8 --model.overrides.num_attention_heads 2 --model.overrides.num_hidden_layers 1
    --beta2.c 0.8 --eval.at_start --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false
    --max_steps 5
  folder: runs/pretrain-374ec7a4
  last record:
    eval/validation/accuracy: 0.0
    eval/validation/bits_per_byte: 3.3966088373294903
    eval/validation/loss: 5.591580867767334
    eval/validation/perplexity: 268.1592090561713
    step: 5
    train/accuracy: 0.03125
    train/beta2: 0.999
    train/bits_per_byte: 4.102323682511349
    train/grad_norm: 0.7566516212581474
    train/loss: 5.59816837310791
    train/loss_avg: 5.59816837310791
    train/lr: 0.0005578270575938212
    train/perplexity: 269.9315404901243
    train/skipped: 0
    train/tokens: 156
  recipe: pretrain
cached:
  flags: --teacher.name base --student.layers 1 --data.train chats.jsonl --data.chat_template chatml.jinja --teacher.top_k
    4 --teacher.cache cache --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps
    5
  folder: runs/distill-f9f4ec49
  last record:
    eval/validation/accuracy: 0.0
    eval/validation/agreement: 0.8333333333333334
    eval/validation/loss: 5.411234378814697
    eval/validation/perplexity: 223.9078398067143
    eval/validation/teacher_perplexity: 225.0418688128906
    eval/validation/top_k_divergence: 0.002095686737447977
    step: 5
    train/accuracy: 0.16666666666666666
    train/beta2: 0.999
    train/ce_loss: 5.36613913377126
    train/grad_norm: 0.8151367743344842
    train/kd_loss: 0.002117512805853039
    train/loss: 2.684128522872925
    train/loss_avg: 2.684128522872925
    train/lr: 0.0005578270575938212
    train/perplexity: 214.0349017545721
    train/skipped: 0
    train/tokens: 508
  recipe: distill
dpo:
  flags: --model.name base --data.train preferences.jsonl --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every
    1 --log.tensorboard false --max_steps 5
  folder: runs/dpo-84a487a3
  last record:
    eval/validation/accuracy: 1.0
    eval/validation/chosen_log_prob: -14.816381454467773
    eval/validation/chosen_reward: 0.13894252479076385
    eval/validation/loss: 0.6143526434898376
    eval/validation/margin: 0.164332777261734
    eval/validation/rejected_log_prob: -11.87281322479248
    eval/validation/rejected_reward: -0.025390243157744408
    step: 5
    train/accuracy: 1.0
    train/beta2: 0.999
    train/chosen_log_prob: -14.860466480255127
    train/chosen_reward: 0.13432364165782928
    train/grad_norm: 0.5222897539128022
    train/loss: 0.6170703172683716
    train/loss_avg: 0.6170703172683716
    train/lr: 0.0005578270575938212
    train/margin: 0.15842152386903763
    train/rejected_log_prob: -11.865736961364746
    train/rejected_reward: -0.024097871966660023
    train/skipped: 0
    train/tokens: 246
  recipe: dpo
lora:
  flags: --model.name base --data.train chats.jsonl --data.chat_template chatml.jinja --lora.rank 2 --lora.export adapter
    --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/finetune-3db67dc2
  last record:
    eval/validation/accuracy: 0.0
    eval/validation/loss: 5.41235876083374
    eval/validation/perplexity: 224.1596680863821
    step: 5
    train/accuracy: 0.16666666666666666
    train/beta2: 0.999
    train/grad_norm: 1.8528541588374732
    train/loss: 5.4577507972717285
    train/loss_avg: 5.4577507972717285
    train/lr: 0.0005578270575938212
    train/perplexity: 234.56927410383085
    train/skipped: 0
    train/tokens: 508
  recipe: finetune
pipeline:
  flags: --model.name base --data.train text.txt --data.seq_len 16 --sample.tokens 0 --seed 1 --batch_size 2 --optim.lr 0.003
    --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/pretrain-7b6fafdb
  last record:
    eval/validation/accuracy: 0.09523809523809523
    eval/validation/bits_per_byte: 7.931469751128078
    eval/validation/loss: 5.2358818508329845
    eval/validation/perplexity: 187.8947198963828
    step: 5
    train/accuracy: 0.0
    train/beta2: 0.999
    train/bits_per_byte: 8.263303809420194
    train/grad_norm: 1.2536369336902682
    train/loss: 5.454938888549805
    train/loss_avg: 5.454938888549805
    train/lr: 0.0005578270575938212
    train/perplexity: 233.91055477297212
    train/skipped: 0
    train/tokens: 149
  recipe: pretrain
pruned:
  flags: --teacher.name base --student.size 0.7 --kd.hidden_weight 1 --data.train text.txt --data.seq_len 16 --sample.tokens
    0 --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/distill-0c29794c
  last record:
    eval/validation/accuracy: 0.09523809523809523
    eval/validation/agreement: 0.7619047619047619
    eval/validation/divergence: 0.014783480337687902
    eval/validation/hidden_loss: 0.03252245858311653
    eval/validation/loss: 5.256096363067627
    eval/validation/perplexity: 191.7315563179678
    eval/validation/teacher_perplexity: 212.1659671996026
    step: 5
    train/accuracy: 0.0
    train/beta2: 0.999
    train/ce_loss: 5.547677353024483
    train/grad_norm: 0.871178014625231
    train/hidden_loss: 0.0583866685628891
    train/kd_loss: 0.02390752402425278
    train/loss: 2.844179391860962
    train/loss_avg: 2.844179391860962
    train/lr: 0.0005578270575938212
    train/perplexity: 256.6409416385928
    train/skipped: 0
    train/tokens: 160
  recipe: distill
qlora:
  flags: --model.name base --data.train chats.jsonl --data.chat_template chatml.jinja --lora.rank 2 --model.quantize nf4 --batch_size
    2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/finetune-babf6b3a
  last record:
    eval/validation/accuracy: 0.0
    eval/validation/loss: 5.377050876617432
    eval/validation/perplexity: 216.38322718110533
    step: 5
    train/accuracy: 0.16666666666666666
    train/beta2: 0.999
    train/grad_norm: 1.373885134311346
    train/loss: 5.460361003875732
    train/loss_avg: 5.460361003875732
    train/lr: 0.0005578270575938212
    train/perplexity: 235.18227338662874
    train/skipped: 0
    train/tokens: 508
  recipe: finetune
seq2seq:
  flags: --model.name t5 --data.train pairs.jsonl --data.holdout 0.2 --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3
    --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/seq2seq-77661119
  last record:
    eval/validation/loss: 5.007876873016357
    eval/validation/rouge1: 0.0
    eval/validation/rouge2: 0.0
    eval/validation/rougeL: 0.0
    step: 5
    train/beta2: 0.999
    train/grad_norm: 2.770550490395885
    train/loss: 5.102846622467041
    train/loss_avg: 5.102846622467041
    train/lr: 0.0005999999999999998
    train/skipped: 0
    train/tokens: 61
  recipe: seq2seq
sharded:
  flags: --model.name base --data.train text.txt --data.seq_len 16 --sample.tokens 0 --batch_size 2 --optim.lr 0.003 --optim.args.eps
    1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/pretrain-c56f42d4
  last record:
    eval/validation/accuracy: 0.09523809523809523
    eval/validation/bits_per_byte: 7.910981251551609
    eval/validation/loss: 5.222356523786273
    eval/validation/perplexity: 185.37049976658628
    step: 5
    train/accuracy: 0.0
    train/beta2: 0.999
    train/bits_per_byte: 7.999895112565657
    train/grad_norm: 1.3924247801881853
    train/loss: 5.545104742050171
    train/loss_avg: 5.545104742050171
    train/lr: 0.0005578270575938212
    train/perplexity: 255.98138885462168
    train/skipped: 0
    train/tokens: 160
  recipe: pretrain
stream:
  flags: --model.name base --data.train text.txt --data.seq_len 16 --sample.tokens 0 --data.streaming --data.shuffle_buffer
    4 --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard false --max_steps 5
  folder: runs/pretrain-479ddfb1
  last record:
    eval/validation/accuracy: 0.0
    eval/validation/bits_per_byte: 7.799906325284926
    eval/validation/loss: 5.406483173370361
    eval/validation/perplexity: 222.84647423121123
    step: 5
    train/accuracy: 0.0625
    train/beta2: 0.999
    train/bits_per_byte: 7.787474868936079
    train/grad_norm: 1.2283707120222358
    train/loss: 5.397866249084473
    train/loss_avg: 5.397866249084473
    train/lr: 0.0005578270575938212
    train/perplexity: 220.93449372247252
    train/skipped: 0
    train/tokens: 160
  recipe: pretrain
token budget:
  flags: --model.name base --data.train.a.path text.txt --data.train.a.weight 2 --data.train.b.path other.txt --data.train.b.weight
    1 --data.seq_len 16 --max_tokens 135 --batch_size 2 --optim.lr 0.003 --optim.args.eps 1e-3 --log.every 1 --log.tensorboard
    false
  folder: runs/pretrain-400fbe81
  last record:
    eval/a/accuracy: 0.09523809523809523
    eval/a/bits_per_byte: 7.96919944266048
    eval/a/loss: 5.260788917541504
    eval/a/perplexity: 192.63335949690386
    eval/b/accuracy: 0.0
    eval/b/bits_per_byte: 11.070301263764279
    eval/b/loss: 5.755011081695557
    eval/b/perplexity: 315.7690467612589
    step: 5
    train/a/accuracy: 0.09375
    train/a/loss: 5.228075981140137
    train/a/perplexity: 186.43375616101542
    train/a/tokens: 32
    train/accuracy: 0.09375
    train/b/tokens: 0
    train/beta2: 0.999
    train/bits_per_byte: 7.542518603450974
    train/grad_norm: 1.1985936777861967
    train/loss: 5.2280755043029785
    train/loss_avg: 5.2280755043029785
    train/lr: 0.000571974598511419
    train/perplexity: 186.43366726249414
    train/skipped: 0
    train/tokens: 145
  recipe: pretrain
