# CPU and GPU nodes that all mount /mnt/shared, so each model and engine is fetched once.
# Set DROVER_API_KEYS on every node, and start the GPU nodes with `ray start --labels role=gpu`.
# docs/deployment.md has the commands.
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: ingress
    route_prefix: /
    import_path: serve_app:build_ingress
    args:
      autoscaling: {min_replicas: 2, max_replicas: 4}
  - name: chat
    route_prefix: null
    import_path: serve_app:build_model
    runtime_env: &shared
      env_vars:
        DROVER_HOME: /mnt/shared/drover
        HF_HUB_CACHE: /mnt/shared/hub
    args:
      source: unsloth/Qwen3.5-9B-GGUF:Q4_K_M
      context: auto
      cpus: 2
      gpus: 1
      staging: {dir: /var/tmp/drover-models, max_size: 50GiB}   # load from the node's own disk
      autoscaling: {min_replicas: 1, max_replicas: 8}
  - name: chat-small
    route_prefix: null
    import_path: serve_app:build_model
    runtime_env: *shared
    args:
      source: unsloth/Qwen3.5-4B-GGUF:Q4_K_M
      context: auto
      cpus: 8
      node_labels: {role: "!gpu"}     # leave the GPU nodes' CPUs to GPU models
      sleep_after_s: 300
      autoscaling: {min_replicas: 0, max_replicas: 4}
  - name: embed
    route_prefix: null
    import_path: serve_app:build_model
    runtime_env: *shared
    args:
      source: sentence-transformers/all-MiniLM-L6-v2
      task: embed
      context: auto
      cpus: 2
      node_labels: {role: "!gpu"}
      autoscaling: {min_replicas: 1, max_replicas: 8}
