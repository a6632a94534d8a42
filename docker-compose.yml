# docker compose up          one server on the CPU, at 127.0.0.1:8000
# docker compose up gpu      one server on a GPU, at 127.0.0.1:8001
# docker compose up proxy    two replicas behind nginx, at 127.0.0.1:8080
name: isomap

x-server: &server
  build: .
  environment:
    - ISOMAP_MODELS=/files
    - ISOMAP_STORE=/models/.store
    - XDG_CACHE_HOME=/models/.cache # keeps the compiled kernels
    - ISOMAP_API_KEY
    - ISOMAP_EMBED_KEY
    - ISOMAP_METRICS_KEY
    - ISOMAP_POLL_INTERVAL
    - ISOMAP_WORKERS
    - ISOMAP_DEMO
  volumes:
    - ./models:/files:ro # your model files, which user 10001 must be able to read
    - models:/models # the store
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  restart: unless-stopped
  stop_grace_period: 35s # the server gives requests in flight 30 s

services:
  isomap:
    <<: *server
    ports: ["127.0.0.1:8000:8000"]

  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: cuda }
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  replica:
    <<: *server
    profiles: [replicas]
    deploy: { replicas: 2 }

  proxy:
    profiles: [replicas]
    image: nginx:stable-alpine
    volumes: ["./deploy/nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped
    depends_on:
      replica: { condition: service_healthy, restart: true }

volumes:
  models:
