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
  - Tutorials:
      - tutorials/csv-to-predictions.md
      - tutorials/python.md
      - tutorials/deployment.md
  - How-to guides:
      - how-to/simulate.md
      - how-to/check-data.md
      - how-to/predict.md
      - how-to/explain.md
      - how-to/export.md
      - how-to/synthesize.md
      - how-to/compare.md
      - how-to/plan.md
      - how-to/clusters.md
      - how-to/one-institution.md
      - how-to/plugins.md
      - how-to/install.md
      - how-to/run-a-site.md
      - how-to/run-the-server.md
      - how-to/containers.md
      - how-to/secure-sum.md
      - how-to/private-scores.md
      - how-to/oversee-a-site.md
      - how-to/monitor.md
      - how-to/wrong-bound.md
      - how-to/back-up.md
      - how-to/upgrade.md
      - how-to/audit.md
  - Reference:
      - reference/commands.md
      - reference/scenarios.md
      - reference/labels-and-ids.md
      - reference/tables.md
      - reference/images.md
      - reference/limits.md
      - reference/data-sets.md
      - reference/encoders.md
      - reference/dp-gan.md
      - reference/study-settings.md
      - reference/site-settings.md
      - reference/server-settings.md
      - reference/alerts.md
      - reference/metrics.md
      - reference/report.md
      - reference/model-card.md
      - reference/file-formats.md
      - reference/api.md
  - Explanation:
      - explanation/method.md
      - explanation/gaussian.md
      - explanation/dp-gan.md
      - explanation/classifier.md
      - explanation/curves.md
      - explanation/intervals.md
      - explanation/secure-sum.md
      - explanation/calendar.md
      - explanation/threat-model.md
      - explanation/audit.md
  - Results:
      - results/tables.md
      - results/images.md
      - results/paper.md
      - results/cost.md
