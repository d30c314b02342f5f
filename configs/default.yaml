# One small chat model on CPUs. `drover serve`, `serve run` and `serve deploy` all take this file.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: ingress
    route_prefix: /
    import_path: serve_app:build_ingress
    args: {}
  - name: smollm2                     # the `model` that clients ask for
    route_prefix: null
    import_path: serve_app:build_model
    args:
      source: HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0
      aliases: [gpt-4o-mini]
      context: auto                   # tokens per request: the most that fits
      cpus: 1
      autoscaling: {min_replicas: 1, max_replicas: 2, downscale_delay_s: 10}
