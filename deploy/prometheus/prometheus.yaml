# Scrapes the pods of deploy/kubernetes. Add these parts to your Prometheus's configuration.
rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: llmbus-gateway
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/secrets/llmbus/api-key
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [llmbus]
        selectors:
          - role: pod
            label: app.kubernetes.io/name=llmbus,app.kubernetes.io/component=gateway
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance

  - job_name: llmbus-worker
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [llmbus]
        selectors:
          - role: pod
            label: app.kubernetes.io/name=llmbus,app.kubernetes.io/component=worker
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
      # The gateway names the queue in its metrics, and a worker does not.
      - source_labels: [__meta_kubernetes_pod_label_llmbus_queue]
        target_label: queue
