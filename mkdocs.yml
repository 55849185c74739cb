site_name: everyrank
site_dir: build/site
strict: true
# The site also works when it is opened from a folder.
use_directory_urls: false
hooks: [scripts/site_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.top]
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
# There is no `nav`: the hooks take the menu from the README's table of pages.
