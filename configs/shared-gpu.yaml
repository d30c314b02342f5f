# Three models on one 24 GB GPU. The shares add up to 1, and each model is fitted to its share.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: ingress
    route_prefix: /
    import_path: serve_app:build_ingress
    args: {}
  - name: chat
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: unsloth/Qwen3.5-9B-GGUF:Q4_K_M
      context: auto
      gpus: 0.625
      autoscaling: {min_replicas: 1, max_replicas: 1}
  - name: embed
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0
      task: embed
      context: auto
      gpus: 0.1875
      autoscaling: {min_replicas: 1, max_replicas: 1}
  - name: rerank
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: ggml-org/Qwen3-Reranker-0.6B-Q8_0-GGUF
      task: rerank
      context: auto
      gpus: 0.1875
      sleep_after_s: 300              # frees its GPU memory until the next request
      autoscaling: {min_replicas: 1, max_replicas: 1}
