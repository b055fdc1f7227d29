# A whole cluster on one host, in one container, so that workers can reach each other's memory.
#   docker compose -f deploy/docker/compose.yaml up cpu      (or cuda)
x-cluster: &cluster
  restart: unless-stopped
  ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
  environment: [BATON_MODEL, BATON_PREFILL, BATON_DECODE, BATON_API_KEY, HF_TOKEN, HF_ENDPOINT]
  volumes: ["${MODELS:-models}:/models"]
  read_only: true
  tmpfs: [/tmp]
  shm_size: 1gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits: {memlock: -1, nofile: 65536}
  stop_grace_period: 1h # It exits as soon as open replies have ended.
  healthcheck:
    test: [CMD, curl, -fsS, "http://127.0.0.1:8000/ready"]
    interval: 10s
    start_period: 30m

services:
  cpu:
    <<: *cluster
    profiles: [cpu]
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile, target: cpu}
  cuda:
    <<: *cluster
    profiles: [cuda]
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile, target: cuda}
    command: [baton, up, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  models:
