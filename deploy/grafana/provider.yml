apiVersion: 1
providers:
  - name: kvxfer
    type: file
    options:
      path: /etc/grafana/dashboards
