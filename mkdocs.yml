site_name: cktile_jit
site_description: AMD's CK Tile programming model as a Python JIT

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - from-ck.md
      - from-triton.md
      - hardware.md
  - Write:
      - language.md
      - layouts.md
      - descriptors.md
      - tiles.md
      - memory.md
      - mma.md
      - pipelines.md
      - intrinsics.md
  - Run:
      - launching.md
      - ops.md
      - torch.md
      - quantised.md
      - targets.md
      - toolchains.md
  - Inspect:
      - debugging.md
      - pictures.md
      - report.md
      - checker.md
      - simulator.md
      - cli.md
  - Tune:
      - timing.md
      - tuning.md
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
