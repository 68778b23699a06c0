site_name: tilewright
site_dir: build/manual
theme:
  name: readthedocs
  navigation_depth: 2
hooks: [docs/hooks/reference.py]
exclude_docs: hooks/
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Overview: index.md
  - Installing: install.md
  - Tutorial: tutorial.md
  - Coming from Triton or CUDA: switching.md
  - Kernels: kernels.md
  - Thread kernels: threads.md
  - Tiles of any size: sizes.md
  - Fast products: products.md
  - Making a slow kernel fast: tuning.md
  - Tensors: tensors.md
  - Indexing, sorting and contraction: arrays.md
  - NumPy and the array API: array-api.md
  - Streams and graphs: streams.md
  - PyTorch and other libraries: pytorch.md
  - Derived gradients: gradients.md
  - The library: library.md
  - Attention: attention.md
  - A language model: llm.md
  - Safety: safety.md
  - Debugging and limits: debugging.md
  - GPUs and targets: targets.md
  - Performance: performance.md
  - Reference: reference.md
  - Architecture: architecture.md
