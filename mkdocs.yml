site_name: bayes-wreg
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 4}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Fitting: [formulas.md, learning.md, groups.md, smooths.md, curves.md, levels.md, shapes.md, kernels.md, imperfect-rows.md, combining.md, many-fits.md, large-data.md]
  - How to: [dose-response.md, longitudinal.md, meta-analysis.md]
  - Using a fit: [answers.md, checking.md, messages.md, files.md]
  - Other tools: [command-line.md, pymc.md, coming-from.md]
  - Look-up: [model.md, features.md, reference.md, accuracy.md, speed.md, architecture.md, CHANGELOG.md]
