project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
  commonmark: default

website:
  navbar:
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
