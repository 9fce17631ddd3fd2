# Both daemons on one host, watched by Prometheus and Grafana. See docs/deployment.md.
name: kvxfer

x-daemon: &daemon
  build:
    context: ../..
    dockerfile: deploy/image/Dockerfile
  environment:
    KVXFER_SECRET: ${KVXFER_SECRET:?set it to 16 or more random bytes}
    KVXFER_SOCKET_DIR: /run/kvxfer
  volumes:
    - sockets:/run/kvxfer # where the two meet to share memory
  ulimits:
    memlock: -1
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  stop_grace_period: 30s # longer than --drain-timeout

services:
  decode:
    <<: *daemon
    command: decode --listen 0.0.0.0:9882 --data-port 9881 --metrics 0.0.0.0:9884 --pool-size 2GiB
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen('http://127.0.0.1:9884/readyz')
      interval: 5s
      start_period: 2m

  prefill:
    <<: *daemon
    command: >-
      prefill --to decode:9882 --metrics 0.0.0.0:9885
      --pattern scattered --duration 3600 --linger 15
    depends_on:
      decode:
        condition: service_healthy

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvxfer.json
    volumes:
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/kvxfer.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/kvxfer.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/kvxfer.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  sockets:
