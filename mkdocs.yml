site_name: jaxvox
strict: true
theme: readthedocs
exclude_docs: scripts/
site_dir: out/site
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - tutorial.md
  - Tasks: [meshes.md, inputs.md, fields.md, names.md, training.md, upstream.md, stores.md, scaling.md]
  - Background: [method.md, speed.md]
  - reference.md
  - development.md
