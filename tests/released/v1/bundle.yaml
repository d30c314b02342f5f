http_options:
  host: 127.0.0.1
  port: 8000
applications:
- name: ingress
  route_prefix: /
  import_path: serve_app:build_ingress
  args: {}
- name: hub-quantised
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: Acme/Bert:Q8_0
- name: hub-branch
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: Acme/Chat
    revision: next
- name: url
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: http://models.invalid/small.gguf
- name: s3-tag
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: s3://acme/chat:Q8_0
- name: hub-file
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: Acme/Chat/chat-Q8_0.gguf
    mmproj: false
    gpus: 1
- name: local
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: /proc/self/cwd/sources/parts
    draft: Acme/Chat:Q8_0
    lora:
    - /proc/self/cwd/sources/lora.gguf
- name: projector
  route_prefix: null
  import_path: serve_app:build_model
  args:
    source: /proc/self/cwd/sources/small.gguf
    mmproj: /proc/self/cwd/sources/parts/mmproj-vision.gguf
