site_name: everyrank
site_dir: build/site
strict: true
# The site also works when it is opened from a folder.
use_directory_urls: false
hooks: [scripts/site_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 2
            members_order: source
            show_root_heading: true
            show_source: false
            show_bases: false
            show_labels: false
            show_signature_annotations: true
            separate_signature: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - writing-tests.md
      - scripts.md
      - virtual-gpus.md
      - advice.md
      - parity.md
      - assertions.md
      - existing-suites.md
      - migrating.md
      - watch.md
      - races-and-faults.md
      - traces.md
      - threads.md
      - compile.md
      - rpc.md
      - ci.md
      - triage.md
      - cluster.md
      - devices.md
      - backends.md
      - conformance.md
  - Reference:
      - api.md
      - configuration.md
      - commands.md
      - findings.md
      - verdicts.md
      - pytest-features.md
      - assertion-rules.md
      - ci-rules.md
      - triage-rules.md
      - cluster-rules.md
      - conformance-cases.md
      - formats.md
      - vendors.md
      - supported.md
      - tested-backends.md
      - performance.md
      - changelog.md
  - How it works:
      - architecture.md
      - engines.md
      - thread-engine.md
      - fallbacks.md
      - contributing.md
