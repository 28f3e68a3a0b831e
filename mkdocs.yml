site_name: dataservice
site_description: A data loader for machine learning
site_dir: build/site
use_directory_urls: false

theme:
  name: readthedocs
  hljs_languages: [yaml]

extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {use_pygments: false}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - concepts.md
  - installing.md
  - Guides:
      - guides/switch-from-dataloader.md
      - guides/images.md
      - guides/language-model.md
      - guides/speech-and-video.md
      - guides/tables.md
      - guides/s3.md
      - guides/checkpoint-and-resume.md
      - guides/loss-spike.md
      - guides/bottleneck.md
      - guides/shared-service.md
  - API reference:
      - reference/dataset.md
      - reference/loader.md
      - reference/service.md
      - reference/image.md
      - reference/audio.md
      - reference/video.md
      - reference/cluster.md
      - reference/coordination.md
      - reference/devices.md
      - reference/integrations.md
      - reference/errors.md
  - In detail:
      - details/pipelines.md
      - details/streams.md
      - details/snapshots.md
      - details/recipes.md
      - details/loaders.md
      - details/dataloader.md
      - details/frameworks.md
      - details/tf-data.md
      - details/ranks.md
      - details/resume.md
      - details/steering.md
      - details/statistics.md
      - details/faults.md
      - details/networks.md
  - Formats:
      - formats/files.md
      - formats/tables.md
      - formats/arrays.md
      - formats/object-stores.md
      - formats/images.md
      - formats/video.md
      - formats/audio.md
      - formats/stored.md
  - Operations:
      - operations/clusters.md
      - operations/schedulers.md
      - operations/command.md
      - operations/monitoring.md
      - operations/journal.md
      - operations/gpus.md
      - operations/coordination.md
  - Limits and security:
      - limits.md
      - security.md
  - Measurements:
      - measurements/comparison.md
      - measurements/performance.md
      - measurements/faults.md
  - The code:
      - architecture.md
      - development.md
