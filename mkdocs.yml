site_name: nbdiff
site_description: Automatic differentiation of NumPy and Numba code on the CPU
theme: readthedocs
extra_css: [tables.css]
markdown_extensions:
  - md_in_html
  - pymdownx.superfences
  - pymdownx.highlight: {use_pygments: false}
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - gallery.md
  - Guides:
      - differentiation.md
      - jit.md
      - python.md
      - differentiating-numba.md
      - calling-from-numba.md
      - migrating.md
  - Science: [science.md, solvers.md, scipy.md]
  - Machine learning: [training.md, optimizers.md, checkpoints.md, distributed.md]
  - Reference: [reference.md, api.md, limits.md]
  - The project: [performance.md, benchmarks.md, architecture.md]
