website:
  sidebar:
    collapse-level: 1
    contents:
      - index.ipynb
      - {section: Tutorials, contents: "tutorials/*.ipynb"}
      - {section: Guides, contents: "guides/*.ipynb"}
      - text: "---"
      - {section: Encoder, contents: "encoder/*.ipynb"}
      - {section: GroupDiff, contents: "groupdiff/*.ipynb"}
      - {section: Grasp, contents: "grasp/*.ipynb"}
      - {section: Views, contents: "views/*.ipynb"}
      - {section: Motion, contents: "motion/*.ipynb"}
      - text: "---"
      - 00_init.ipynb
      - {section: Core, contents: "core/*.ipynb"}
      - {section: Media, contents: "media/*.ipynb"}
      - {section: Layers, contents: "layers/*.ipynb"}
      - {section: Pictures, contents: "show/*.ipynb"}
      - {section: Engine, contents: "engine/*.ipynb"}
      - {section: Runs, contents: "engine/runs/*.ipynb"}
      - {section: Callbacks, contents: "engine/callbacks/*.ipynb"}
      - {section: Verbs, contents: "engine/verbs/*.ipynb"}
      - {section: Command line, contents: "cli/*.ipynb"}
