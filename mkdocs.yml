site_name: stablegd
site_description: Train a neural network and see how well it generalises, with no validation split.
site_dir: build/site
use_directory_urls: false # so that the pages also open from the disk
hooks: [docs/hooks.py]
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
  font: false # web fonts would need the network
  features: [navigation.footer, navigation.sections, search.highlight]
  palette:
    primary: blue grey
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            extensions: [docs/hooks.py:ConstantDefaults]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - A model from your table: guide-table.md
      - What the theorems say about a run: tutorial.md
      - Your PyTorch model: guide-pytorch.md
  - Held-out results: held-out.md
  - Models of tables:
      - Estimators: estimators.md
      - The fit report and predictions: fit.md
      - Reading tables: tables.md
      - The model file: model-file.md
  - Training and measuring:
      - Training: training.md
      - Reading and saving a run: run.md
      - Curvature: curvature.md
      - Leave-one-out from a single run: single-run.md
      - Which rows made this prediction: influence.md
      - PyTorch modules: pytorch.md
      - The monitor: monitor.md
      - Long runs and clusters: long-runs.md
  - Theory:
      - Analysing a table: analyse.md
      - Bounds: bounds.md
      - Kernels and the oracle: kernels.md
      - Error, depth and size: weak-convexity.md
      - Checking the inequalities: verify.md
      - Studies: studies.md
  - Proofs:
      - A bound on the true error: error-bound.md
      - The certificate: certificate.md
      - Corrections to the papers: corrections.md
  - Reference:
      - Commands: reference/commands.md
      - Estimators: reference/estimators.md
      - Models and losses: reference/models.md
      - Training: reference/training.md
      - Curvature and stability: reference/stability.md
      - PyTorch: reference/pytorch.md
      - Theory: reference/theory.md
      - Errors and warnings: reference/errors.md
      - Glossary: glossary.md
  - The project:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
