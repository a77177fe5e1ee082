site_name: rlcore
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
exclude_docs: "*.py"
extra_css: [css/manual.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., backends, kernels]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: true}
            docstring_section_style: list
            extensions: [docs/api/properties.py]
            filters: public
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            preload_modules: [rlcore_backends]
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/dqn.md
      - tutorials/ppo.md
      - tutorials/jit.md
      - tutorials/language-model.md
      - tutorials/transducer.md
  - Topics:
      - backends.md
      - gpus.md
      - random.md
      - trees.md
      - distributions.md
      - replay.md
      - replay-research.md
      - replay-saving.md
      - returns.md
      - normalizers.md
      - losses.md
      - language-models.md
      - transducers.md
      - decoding.md
      - evolution.md
      - evolution-strategies.md
      - distributed.md
  - Guides:
      - examples.md
      - migrating.md
      - rlax.md
      - support.md
      - performance.md
      - promises.md
  - architecture.md
  - Reference:
      - api/rlcore.md
      - api/random.md
      - api/trees.md
      - api/distributions.md
      - api/replay.md
      - api/returns.md
      - api/normalizers.md
      - api/losses.md
      - api/decoding.md
      - api/mutation.md
      - api/evolution.md
      - api/distributed.md
      - api/compat.md
