site_name: vcc_lightning
site_dir: build/docs
theme:
  name: readthedocs
  highlightjs: false
extra_css:
  - tables.css
nav:
  - index.md
  - Tutorials:
      - tutorials/training.md
      - tutorials/tokens.md
      - tutorials/vectors.md
      - tutorials/messages.md
      - tutorials/games.md
      - tutorials/populations.md
      - tutorials/language-model.md
      - tutorials/lexicons.md
      - tutorials/experiments.md
      - tutorials/contexts.md
      - tutorials/own-models.md
      - tutorials/frontier.md
  - How to:
      - how-to/lightning.md
      - how-to/own-parts.md
      - how-to/runs.md
      - how-to/devices.md
      - how-to/lexicon-networks.md
      - how-to/sweeps.md
  - Reference:
      - reference/api.md
      - reference/settings.md
      - reference/run-folder.md
      - reference/tables.md
      - reference/solver.md
      - reference/calibration.md
  - Background:
      - background/model.md
      - background/results.md
      - background/common-ground.md
      - background/speed.md
      - background/architecture.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  # The colours are written into the pages, so the manual needs no script from elsewhere.
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_signature: false
            merge_init_into_class: true
            members: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
