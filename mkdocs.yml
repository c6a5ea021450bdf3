site_name: covey
site_description: Groups of agents that survive hangs, loops and crashes
site_dir: .cache/site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warnings: false, returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true  # or the fields of events and records would be missing
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
nav:
  - Start:
      - index.md
      - tutorial.md
      - choosing.md
      - glossary.md
  - Build agents:
      - adopt.md
      - groups.md
      - models.md
      - patterns.md
      - side-effects.md
      - conversations.md
      - memory.md
      - role-ports.md
      - configuration.md
  - Find failures:
      - sim.md
      - check.md
      - traces.md
      - audit.md
      - audit-formats.md
      - record.md
      - pages.md
  - Run in production:
      - serve.md
      - deployment.md
      - console.md
      - managing.md
      - liveness.md
      - sleeptime.md
      - remote.md
      - temporal.md
  - Analyse data:
      - notebook.md
  - Study fleets:
      - lab.md
      - lab-methods.md
      - lab-attacks.md
      - lab-studies.md
      - lab-routing.md
      - lab-learning.md
  - Reference:
      - reference.md
      - errors.md
      - Python API:
          - api/covey.md
          - api/types.md
          - api/events.md
          - api/testing.md
          - api/sim.md
          - api/serve.md
          - api/audit.md
          - api/liveness.md
          - api/notebook.md
          - api/lab.md
      - benchmarks.md
      - compatibility.md
      - architecture.md
