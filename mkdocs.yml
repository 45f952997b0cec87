site_name: truetally
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
plugins: [search, offline]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # which would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra:
  polyfills: [assets/iframe-worker.js]  # from docs/hooks.py, and not from the network

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as git hosts do

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - findings.md
      - commands.md
  - Watch a run:
      - runs.md
      - other-logs.md
      - launcher.md
      - guard.md
      - watch.md
      - report.md
      - sweeps.md
  - Record in your code:
      - concepts.md
      - tally.md
      - loops.md
      - distributed.md
      - evaluation.md
      - text.md
      - numerics.md
      - sinks.md
  - Trainers:
      - integrations/transformers.md
      - integrations/lightning.md
      - integrations/accelerate.md
      - integrations/deepspeed.md
      - integrations/torchmetrics.md
      - integrations/fairseq.md
  - Reference:
      - reference.md
      - log-format.md
      - recipes.md
      - examples/index.md
      - benchmarks.md
      - scorecard.md
  - Project:
      - changelog.md
      - contributing.md
      - architecture.md

not_in_nav: examples/*
