site_name: dpvger
site_dir: build/docs
strict: true
use_directory_urls: false  # So that the built pages also open straight from the disk.

theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from an outside address.
extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start here: index.md
  - privacy.md
  - architecture.md
  - Changelog: changelog.md
  - Tutorials:
      - tutorials/csv-to-predictions.md
      - tutorials/survival.md
      - tutorials/python.md
      - tutorials/deployment.md
  - How-to guides:
      - how-to/check-data.md
      - how-to/late-outcomes.md
      - how-to/simulate.md
      - how-to/use-a-model.md
      - how-to/compare.md
      - how-to/one-institution.md
      - how-to/plugins.md
      - how-to/install.md
      - how-to/run-a-site.md
      - how-to/run-the-server.md
      - how-to/secure-sum.md
      - how-to/private-scores.md
      - how-to/oversee-a-site.md
      - how-to/back-up.md
  - Reference:
      - reference/commands.md
      - reference/scenarios.md
      - reference/data.md
      - reference/outcomes.md
      - reference/tables.md
      - reference/images.md
      - reference/data-sets.md
      - reference/encoders.md
      - reference/dp-gan.md
      - reference/settings.md
      - reference/monitoring.md
      - reference/report.md
      - reference/model-card.md
      - reference/file-formats.md
      - reference/api.md
  - Explanation:
      - explanation/method.md
      - explanation/classifier.md
      - explanation/tables.md
      - explanation/secure-sum.md
      - explanation/audit.md
  - Results:
      - results/tables.md
      - results/images.md
      - results/schedule.md
      - results/paper.md
      - results/cost.md
