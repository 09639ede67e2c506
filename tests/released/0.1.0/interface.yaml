# What the released manual shows. An entry may stop working only where CHANGELOG.md names it in an upgrade step.
python:
  toolkit:
  - CheckpointConfig
  - Engine(model, optimizer, *, scheduler=None, max_grad_norm=0.0, handlers=(), precision=None, compile=False, activation_checkpointing=False, parallel=None, split=None, accelerator=None)
  - Engine.__call__(*args, **kwargs)
  - Engine.run(function)
  - Engine.accumulating()
  - Engine.backward(tensor, gradient=None)
  - Engine.step()
  - EvalConfig
  - GuardConfig
  - Hook()
  - Hook.on_run_start(trainer)
  - Hook.on_run_end(trainer)
  - Hook.on_leave(trainer, error)
  - Hook.on_epoch_start(trainer)
  - Hook.on_epoch_end(trainer)
  - Hook.on_step_start(trainer)
  - Hook.on_batch_start(trainer, batch)
  - Hook.on_batch_end(trainer, batch, loss)
  - Hook.on_gradients(trainer)
  - Hook.on_update(trainer, step)
  - Hook.on_skip(trainer, step)
  - Hook.on_rollback(trainer, origin)
  - Hook.on_eval_start(trainer)
  - Hook.on_eval_end(trainer, metrics)
  - Hook.on_log(trainer, metrics)
  - Hook.on_checkpoint(trainer, path)
  - Hook.state_dict()
  - Hook.load_state_dict(state)
  - LogConfig
  - ParallelConfig
  - RampConfig
  - RecipeConfig
  - RecipeConfig.monitors()
  - RecipeConfig.require(needs, example)
  - Run(path)
  - Run.metrics
  - Run.rollbacks
  - Run.state
  - Run.plot(*others)
  - Run.status()
  - ScoredEvalConfig
  - Settings
  - Settings.from_dict(values)
  - Settings.to_dict()
  - Step(number, loss, grad_norm, updated, reason='', kind='updated')
  - Task()
  - Task.loss(model, batch)
  - Task.weight(batch)
  - Task.tokens(batch)
  - Task.to_device(batch, device)
  - Task.split(model, mesh)
  - Task.setup(engine)
  - Task.state_dict()
  - Task.load_state_dict(state)
  - TrainConfig
  - Trainer(model, task, data, config, *, collate=None, evals=None, metrics=(), hooks=(), optimizer=None, scheduler=None, accelerator=None)
  - Trainer.fit()
  - Trainer.steps()
  - Trainer.evaluate()
  - Trainer.stop()
  - Trainer.record(name, value, reduce='mean')
  - Trainer.file(name)
  - Trainer.step
  - Trainer.updates
  - Trainer.epoch
  - Trainer.last_step
  - Trainer.finished
  - Trainer.export_step
  - Trainer.metrics
  - Trainer.listed
  - TrainingError
  - UsageError
  - launch(main, config_class, defaults=None)
  - record(name, value, reduce='mean')
  - setting(default, *, minimum=None, maximum=None, below=None, neutral=False, secret=False)
  toolkit.data:
  - Chat(tokenizer, config)
  - Chat.teach_stops(model)
  - ChatConfig
  - Corpus(config, *, eval_only=False)
  - Corpus.prepare(tokenizer, seed=0, shuffle=True)
  - DataConfig
  - DataConfig.given
  - DataConfig.has_validation
  - Examples(config, *, eval_only=False)
  - Examples.prepare(form)
  - Labelled(tokenizer, config, head=())
  - Labelled.model_fields
  - LabelledConfig
  - Pairs(tokenizer, config)
  - Pairs.teach_language(model)
  - PairsConfig
  - Prepared(train, evals, sources, collate, show)
  - collate_rows(rows)
  - holds_conversations(config)
  - preview(data, config)
  toolkit.models:
  - Export(tokenizer=None)
  - LoraConfig
  - ModelConfig
  - ModelConfig.pretrained
  - StudentConfig
  - TeacherConfig
  - add_lora(model, config, base, seed=0)
  - head_labels(config)
  - load_model(config, tokenizer, run=None, seq_len=None, *, kind='CausalLM', fields=None, frozen=False, everywhere=False, flag='--model.name')
  - load_student(model, student, teacher, tokenizer, run, seq_len=None)
  - load_teacher(config, tokenizer, run, seq_len=None)
  - load_tokenizer(config, corpus=None)
  - token_bytes(tokenizer)
  toolkit.tasks:
  - CausalLM(config=None)
  - Classification(config=None)
  - Distillation(task, teacher, config=None, *, divergence=None, shard=True)
  - GenerateConfig
  - KDConfig
  - LossConfig
  - Seq2Seq(tokenizer, max_tokens, beams=1, config=None)
  - TeacherCache(config, tokenizer, temperature, run)
  - TeacherCache.attach(data, seq_len=None)
  - distillation_loss(student, teacher, targets, config=None)
  toolkit.metrics:
  - Accuracy()
  - BitsPerByte(token_bytes)
  - Metric()
  - Metric.measure(outputs)
  - Metric.compute(totals)
  - PerSource(names)
  - Perplexity()
  - Scored(names, *, texts)
  toolkit.hooks:
  - AlertConfig
  - MonitorConfig
  - Predictions(labels=())
  - SampleConfig
  - Samples(tokenizer, config, *, chat=False, prefix='')
  - monitors(config, alerts=None)
  toolkit.optim:
  - Beta2Config
  - OptimConfig
  - ScheduleConfig
  - Schedules(optimizer, total, schedule=None, beta2=None, scheduler=None)
  - Schedules.step()
  - Schedules.current()
  - Schedules.state_dict()
  - Schedules.load_state_dict(state)
  - build_optimizer(model, config)
attributes:
  Trainer: [config, model, task, hooks, engine, optimizer, accelerator, clock]
  Engine: [model, optimizer, scheduler, accelerator, device]
  Step: [number, loss, grad_norm, updated, reason, kind]
flags:
  all: [output_dir, max_steps, epochs, steps_per_epoch, stop_after, time_limit, batch_size, micro_batch_size, dry_run,
    seed, shuffle, skip_batches, workers, precision, compile, activation_checkpointing, deterministic, tune_allocator,
    optim.name, optim.lr, optim.weight_decay, optim.max_grad_norm, optim.args, schedule.name, schedule.warmup_steps,
    schedule.warmup_fraction, schedule.floor, schedule.args, beta2.init, beta2.c, ramp.start, ramp.increment, ramp.every,
    guard.spikes, guard.sigmas, guard.patience, guard.rollbacks, eval.every, eval.each_epoch, eval.micro_batch_size,
    eval.max_rows, eval.patience, eval.only, log.every, log.tensorboard, log.trackers, log.project, checkpoint.every,
    checkpoint.minutes, checkpoint.at_start, checkpoint.keep, checkpoint.milestones, checkpoint.milestone_weights_only,
    checkpoint.best, checkpoint.best_mode, checkpoint.export, checkpoint.background, checkpoint.upload, checkpoint.resume,
    checkpoint.weights_only, checkpoint.restart_data, parallel.tensor, parallel.pipeline, parallel.timeout, preview,
    prepare, monitor.speed, monitor.health, monitor.memory, monitor.profile, monitor.dump_batches, monitor.dump_activations,
    monitor.gc_every, alerts.urls, alerts.quiet_minutes, alerts.stall_minutes, model.name, model.from_scratch, model.overrides,
    model.tokenizer, model.attention, data.text_column, data.prompt_column, data.completion_column, data.messages_column,
    data.label_column, data.pair_column, data.columns, data.encoding, data.documents, data.quoted, data.skip_broken,
    data.special_tokens, data.token_dtype, data.config, data.split, data.train, data.validation, data.test, data.holdout,
    data.seq_len, data.streaming, data.shuffle_buffer, data.cache_dir, loss.label_smoothing, loss.z_loss, loss.chunked,
    loss.packed]
  pretrain: [sample.prompts, sample.tokens, sample.temperature, sample.each_eval]
  finetune: [lora.rank, lora.alpha, lora.dropout, lora.targets, lora.export, data.train_on, data.chat_template,
    sample.prompts, sample.tokens, sample.temperature, sample.each_eval]
  seq2seq: [eval.metrics, data.target_len, data.prefix, data.source_lang, data.target_lang, generate.beams, sample.prompts,
    sample.tokens, sample.temperature, sample.each_eval]
  classify: [eval.metrics, data.labels]
  distill: [teacher.name, teacher.shard, teacher.top_k, teacher.cache, student.layers, kd.weight, kd.ce_weight,
    kd.temperature, kd.divergence, kd.beta, data.train_on, data.chat_template, sample.prompts, sample.tokens, sample.temperature,
    sample.each_eval]
commands:
  init: [DIR]
  status: [RUN]
  plot: [RUN, -o, --output]
  stop: [RUN, --at]
  save: [RUN]
  export: [CHECKPOINT, DIR]
  generate: [MODEL, --prompt, --tokens, --temperature, --seed, --raw]
metrics:
  pretrain: [step, train/loss, train/loss_avg, train/lr, train/beta2, train/grad_norm, train/tokens, train/skipped,
    speed/tokens_per_second, train/z_loss, train/perplexity, train/accuracy, train/bits_per_byte, train/a/tokens,
    train/a/loss, train/a/accuracy, train/a/perplexity, train/b/tokens, train/b/loss, train/b/accuracy, train/b/perplexity,
    eval/a/loss, eval/a/perplexity, eval/a/accuracy, eval/a/bits_per_byte, eval/b/loss, eval/b/perplexity, eval/b/accuracy,
    eval/b/bits_per_byte, speed/tflops, speed/mfu, speed/data_seconds, speed/forward_seconds, speed/backward_seconds,
    speed/optimizer_seconds, speed/evaluation_seconds, speed/saving_seconds, memory/peak_gb, health/param_norm,
    health/grad_norm_clipped, health/grad_norm/model.embed_tokens, health/grad_norm/model.layers.0, health/grad_norm/model.layers.1,
    health/grad_norm/model.norm, health/lr/decay, health/lr/no_decay]
  distill: [step, train/loss, train/loss_avg, train/lr, train/beta2, train/grad_norm, train/tokens, train/skipped,
    speed/tokens_per_second, train/ce_loss, train/kd_loss, train/perplexity, train/accuracy, eval/validation/loss,
    eval/validation/perplexity, eval/validation/accuracy, eval/validation/teacher_perplexity, eval/validation/divergence,
    eval/validation/agreement]
