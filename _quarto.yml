project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    css: styles.css
    filters: [{at: post-quarto, path: site.lua}]
    toc: true
    html-math-method: mathml  # formulas need no network
    grid:
      body-width: 1000px
      margin-width: 200px

website:
  page-navigation: true
  navbar:
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
