site_name: congater-audio
site_description: Gating adapters that dial device, place and speaker information out of audio transformers
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - data.md
      - training.md
      - measuring.md
      - new-recorder.md
      - embeddings.md
      - speech.md
      - wrapping.md
      - deployment.md
      - recipe.md
  - Background:
      - method.md
      - results.md
      - performance.md
      - limits.md
  - Look-up:
      - reference.md
      - architecture.md
validation:
  omitted_files: warn
  anchors: warn
hooks:
  - .ci/site_hooks.py
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: true
