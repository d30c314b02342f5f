# One GPU of 16 GB or more. Qwen3.5 9B reasons, calls tools and reads images; its weights take 5.7 GB.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: ingress
    route_prefix: /
    import_path: serve_app:build_ingress
    args: {default_model: qwen3.5-9b}
  - name: qwen3.5-9b
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: unsloth/Qwen3.5-9B-GGUF:Q4_K_M
      context: auto                   # the most that fits the GPU; `drover plan` shows it
      cpus: 2
      gpus: 1
      autoscaling: {min_replicas: 1, max_replicas: 1}
