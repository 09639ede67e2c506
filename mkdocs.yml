site_name: accelerate-toolkit
strict: true
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
plugins: [search]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - install.md
  - Tutorials:
      - tutorials/pretrain.md
      - tutorials/own-architecture.md
      - tutorials/finetune.md
      - tutorials/distil.md
  - Guides:
      - Set up a run:
          - guides/from-trainer.md
          - guides/data.md
          - guides/models.md
          - guides/training.md
      - Train:
          - guides/pretraining.md
          - guides/finetuning.md
          - guides/lora.md
          - guides/preferences.md
          - guides/classification.md
          - guides/seq2seq.md
          - guides/distillation.md
          - guides/stages.md
      - Keep it alive:
          - guides/checkpoints.md
          - guides/uploading.md
          - guides/monitoring.md
      - Score and use it:
          - guides/evaluation.md
          - guides/answers.md
          - guides/benchmarks.md
          - guides/studies.md
          - guides/generating.md
          - guides/export.md
      - Scale up:
          - guides/cluster.md
          - guides/parallel.md
          - guides/large-models.md
          - guides/gpu.md
      - Write your own:
          - guides/extending.md
          - guides/own-model.md
          - guides/sampling.md
          - guides/grpo.md
  - Reference:
      - reference/flags.md
      - reference/settings.md
      - reference/commands.md
      - reference/api.md
      - reference/data-formats.md
      - reference/conversations.md
      - reference/caches.md
      - reference/formats.md
      - reference/nodes.md
      - reference/faults.md
      - reference/versions.md
      - reference/fast-path.md
      - reference/families.md
      - reference/performance.md
      - reference/results.md
  - troubleshooting.md
  - glossary.md
  - The project:
      - internals/architecture.md
      - internals/contributing.md
      - changelog.md
