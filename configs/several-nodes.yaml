# One model divided between three nodes of a Ray cluster. See docs/several-nodes.md.
# The nodes talk without authentication or encryption: use this only on a network that you trust.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: ingress
    route_prefix: /
    import_path: serve_app:build_ingress
    args: {}
  - name: smollm2
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0   # a stand-in for your large model
      nodes: 3
      trusted_network: true
      cpus: 1                         # on each node, as is `gpus`
      # node_labels: {role: storage}  # picks the first node, the only one that needs the file
      context: auto
      autoscaling: {min_replicas: 1, max_replicas: 1}
