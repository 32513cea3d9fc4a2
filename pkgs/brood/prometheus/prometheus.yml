# Watches a fleet. Beside this file go alerts.yml and a list of each job's targets, which Prometheus reads
# again when it changes. The label `host` is a machine's name in the fleet: the dashboard and the alerts join on it.
#
#   [{"targets": ["10.0.0.1:7071"], "labels": {"host": "brood-1"}}]
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: brood
    file_sd_configs:
      - files: [targets/brood.json]

  # Taps are in brood's own network namespace. node-exporter sees only the one veth, brood0, so sandboxes do
  # not slow its scrape, and it needs no filter.
  - job_name: node
    file_sd_configs:
      - files: [targets/node.json]

  # HAProxy's own exporter.
  - job_name: brood-gateway
    file_sd_configs:
      - files: [targets/brood-gateway.json]
