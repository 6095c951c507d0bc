site_name: jconv
site_dir: build/site
use_directory_urls: false # So that the site can be read from disk.
theme: readthedocs

nav:
  - Getting started: index.md
  - Mixed precision:
      - precision.md
      - verify.md
      - loss-scaling.md
      - recipes.md
      - keras.md
  - Convolutions:
      - variants.md
      - porting.md
      - fusion.md
      - algorithms.md
      - portable.md
  - Running it:
      - devices.md
      - quantization.md
      - shipping.md
      - performance.md
  - Reference:
      - api.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { returns_named_value: false, returns_multiple_items: false }
            filters: ["!^_", "!^tree_", "!^on_"] # Python, JAX and Keras call these.
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
