# The fleet with its roles apart. See docs/operations.md for the .env file that this needs.
name: ace-fleet

x-bus: &bus
  REDIS_URL: redis://redis:6379/0
  ACE_SECRET_KEY: ${ACE_SECRET_KEY:?Set it in .env, to the output of openssl rand -hex 32}

x-role: &role
  build: { context: ., target: base }
  restart: unless-stopped
  stop_grace_period: 45s
  environment: *bus
  depends_on:
    redis: { condition: service_healthy }

x-ready: &ready
  test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
  interval: 5s
  start_period: 60s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: ace
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env, to the output of openssl rand -hex 16}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, ace], interval: 2s, retries: 30 }

  redis:
    image: valkey/valkey:8
    restart: unless-stopped
    command: [valkey-server, --save, ""]
    healthcheck: { test: [CMD, valkey-cli, ping], interval: 2s, retries: 30 }

  control:
    <<: *role
    command: [control, --host, 0.0.0.0]
    environment:
      <<: *bus
      DATABASE_URL: postgres://ace:${POSTGRES_PASSWORD}@postgres/ace
      ACE_GATEWAY_URL: ${ACE_GATEWAY_URL:-http://127.0.0.1:8001}
      ACE_GATEWAY_INTERNAL_URL: http://gateway:8000
      ACE_ADMIN_PASSWORD: ${ACE_ADMIN_PASSWORD:-}
      ACE_ADMIN_TOKEN: ${ACE_ADMIN_TOKEN:-}
    ports: [127.0.0.1:8000:8000]
    healthcheck: *ready
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }

  gateway:
    <<: *role
    command: [gateway, --host, 0.0.0.0]
    ports: [127.0.0.1:8001:8000]
    healthcheck: *ready

  worker:
    <<: *role
    build: { context: ., target: worker }
    hostname: worker
    command: [worker, --host, worker]
    volumes: [cache:/home/ace/.cache]

volumes:
  postgres:
  cache:
