version: 1
keys:
  - name: editor
    key: sk-editor
    models: [small, m]
    requests_per_minute: 600
    max_concurrent: 4
  - {name: editor, key: sk-rotated}
  - {name: digits, key: 0123, models: small}
  - {name: padded, key: " sk-padded ", models: null, requests_per_minute: ~, max_concurrent: }
  - {name: slow, key: sk-slow, requests_per_minute: 0.001}
  - {name: single, key: sk-single, max_concurrent: 1}
  - {name: elsewhere, key: sk-elsewhere, models: [other]}
