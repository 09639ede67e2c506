# For distill.py: a student that answers well enough already learns from the teacher's scores of its own answers.
# Add --teacher.name, --model.name, and --data.train with conversations or prompts.
kd: {on_policy: 0.5, divergence: reverse_kl}
precision: auto
tune_allocator: true
