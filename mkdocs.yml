site_name: congater-audio
site_description: Gating adapters that dial device, place and speaker information out of audio transformers
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - getting-started.md
  - method.md
  - Jobs:
      - audit.md
      - data.md
      - training.md
      - omega.md
      - compare.md
      - new-recorder.md
      - results-out.md
      - speech.md
      - sharing.md
      - wrapping.md
      - deployment.md
      - recipe.md
  - Measurements:
      - results.md
      - performance.md
      - limits.md
  - Look-up:
      - glossary.md
      - api.md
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
