# For a Prometheus on the head node. Check both paths: Ray's temporary folder, and its token.
global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: ray
    authorization:
      credentials_file: /home/ray/.ray/auth_token
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
