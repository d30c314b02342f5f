# Drover writes this file. `drover add`, `rm` and `apply` change it.
x-drover:
  version: 1
applications:
- name: ingress
  route_prefix: /
  import_path: serve_app:build_ingress
  args: {}
- name: kept
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: org/kept
    context: auto
