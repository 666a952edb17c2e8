site_name: anygrad
site_description: Deep learning with PyTorch's names, written once on the array API
strict: true
use_directory_urls: false  # So that the site also opens from disk.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/reference.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Quick start: index.md
  - Coming from PyTorch: pytorch.md
  - Fixing overfitting: overfitting.md
  - Tuning: tuning.md
  - Training: training.md
  - Optimizers: optimizers.md
  - compile: compile.md
  - Sparse input: sparse.md
  - Checkpoints: checkpoints.md
  - Differentiation: differentiation.md
  - Backends: backends.md
  - GPUs: gpu.md
  - Several processes: distributed.md
  - Performance: performance.md
  - CPU kernels: kernels.md
  - Support matrix: support.md
  - Architecture: architecture.md
  - PyTorch's names: names.md
  - Reference:  # docs/reference.py adds a page for each namespace.
      - Overview: reference.md
