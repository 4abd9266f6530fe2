site_name: cktile_jit
site_description: AMD's CK Tile programming model as a Python JIT

nav:
  - Home: index.md
  - Tasks:
      - tutorial.md
      - from-ck.md
      - from-triton.md
      - debugging.md
      - speed.md
      - pipelines.md
      - torch.md
      - launching.md
  - Ready kernels:
      - ops.md
      - quantised.md
  - Writing kernels:
      - language.md
      - layouts.md
      - memory.md
      - tiles.md
      - intrinsics.md
  - Look up:
      - targets.md
      - checker.md
      - cli.md
      - performance.md
      - api.md
  - internals.md

exclude_docs: |
  *.py

validation:
  omitted_files: warn
  anchors: warn

theme: readthedocs

plugins:
  - search
