# Scrapes the three roles. Under `up`, one target has all of their metrics.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ace-fleet
    authorization:
      credentials_file: ace-fleet.token # a read-only API token
    static_configs:
      - targets: ["control:8000", "gateway-1:8001", "gateway-2:8001", "worker-1:9840"]
