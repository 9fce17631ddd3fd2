# For the Compose file. Elsewhere, keep the job's name: KvxferDown looks for it.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: kvxfer
    static_configs:
      - targets: [decode:9884, prefill:9885]
