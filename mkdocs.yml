# Read by Zensical; see `make docs`.
site_name: sharpscape
use_directory_urls: false  # so that the pages work from a directory, without a server
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false}
            extensions: [.ci/resolve_defaults.py]
            members_order: alphabetical
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Guides:
      - Your own recordings: guide-audio.md
      - Two checkpoints: guide-checkpoints.md
      - Your own loop: guide-loop.md
      - Adapters, Hugging Face and Lightning: guide-frameworks.md
      - Reproducing the paper: paper.md
      - What the examples found: findings.md
  - Measuring: [sharpness.md, estimator.md, landscapes.md, curvature.md, checkpoints.md, gpu.md]
  - Training: [tuning.md, training.md, optimizers.md]
  - Studies: [studies.md, layouts.md, data.md, images.md, functions.md, report.md, statistics.md, weights.md, long-studies.md]
  - Reference: [commands.md, {Every option: options.md}, api.md, formats.md, methods.md]
  - About: [benchmarks.md, comparison.md, architecture.md]
