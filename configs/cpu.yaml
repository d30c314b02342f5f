# Chat, embeddings and rerank on one machine with two cores or more.
# With more cores, raise `cpus` and try a larger model, such as unsloth/Qwen3.5-4B-GGUF:Q4_K_M.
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
      source: HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
      aliases: [gpt-4o-mini]
      context: auto
      cpus: 1
      autoscaling: {min_replicas: 1, max_replicas: 4}
  - name: embed
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: sentence-transformers/all-MiniLM-L6-v2
      task: embed
      context: auto
      cpus: 0.5
      autoscaling: {min_replicas: 1, max_replicas: 2}
  - name: rerank
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: cross-encoder/ms-marco-MiniLM-L6-v2
      task: rerank
      context: auto
      cpus: 0.5
      autoscaling: {min_replicas: 1, max_replicas: 2}
