site_name: chainrax
theme:
  name: material
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            heading_level: 2
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
markdown_extensions:
  - admonition
  - pymdownx.superfences
nav:
  - index.md
  - audit.md
  - rules.md
  - checker.md
  - explain.md
  - interpolation.md
  - gpu.md
  - layers.md
  - regularizers.md
  - ecosystem.md
  - coming-from.md
  - faq.md
  - benchmarks.md
  - architecture.md
  - api.md
  - contributing.md
