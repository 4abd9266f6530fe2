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
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/made_functions.py]
            filters:
              - "!^_"
              # What only the compiler uses.
              - "!^(anchors|but|carried|check_assumptions|checked|compact|facts|ir|linked|loaded|owners|refusal|simulator)$"
            inherited_members: true
            members_order: source
            show_if_no_docstring: true
            show_labels: false
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
