# The fleet with its roles apart. docs/user/machines.md gives the .env file that this needs.
name: ace-fleet

x-bus: &bus
  REDIS_URL: redis://:${REDIS_PASSWORD:?Set it in .env, to the output of openssl rand -hex 16}@redis:6379/0
  ACE_SECRET_KEY: ${ACE_SECRET_KEY:?Set it in .env, to the output of openssl rand -hex 32}

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-role: &role
  <<: *confined
  init: true
  read_only: true
  tmpfs: [/tmp]
  stop_grace_period: 90s
  environment: *bus
  depends_on:
    redis: { condition: service_healthy }

x-ready: &ready
  test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
  interval: 5s
  start_period: 60s

x-worker: &worker
  <<: *role
  command: [worker, --host, 0.0.0.0, --port, "9840"]
  environment:
    <<: *bus
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["worker:/home/ace"] # models, compiled kernels and disk tiers
  healthcheck:
    <<: *ready
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9840/readyz')"]

services:
  postgres:
    <<: *confined
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: ace
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env, to the output of openssl rand -hex 16}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, ace], interval: 2s, retries: 30 }

  redis: # it needs no volume: control fills it again from PostgreSQL
    <<: *confined
    image: valkey/valkey:8
    user: valkey
    command: [valkey-server, --bind, 0.0.0.0, --save, "", --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck: { test: [CMD, valkey-cli, -e, ping], interval: 2s, retries: 30 }

  control:
    <<: *role
    build: { context: ., target: control }
    command: [control, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *bus
      DATABASE_URL: postgres://ace:${POSTGRES_PASSWORD}@postgres/ace
      ACE_CONSOLE_URL: ${ACE_CONSOLE_URL:-}
      ACE_OIDC_ISSUER: ${ACE_OIDC_ISSUER:-}
      ACE_OIDC_CLIENT_ID: ${ACE_OIDC_CLIENT_ID:-}
      ACE_OIDC_CLIENT_SECRET: ${ACE_OIDC_CLIENT_SECRET:-}
      ACE_OIDC_SCOPES: ${ACE_OIDC_SCOPES:-}
      ACE_OIDC_GROUPS_CLAIM: ${ACE_OIDC_GROUPS_CLAIM:-}
      ACE_OIDC_ADMIN_GROUPS: ${ACE_OIDC_ADMIN_GROUPS:-}
      ACE_OIDC_READ_ONLY_GROUPS: ${ACE_OIDC_READ_ONLY_GROUPS:-}
      FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-127.0.0.1} # a TLS proxy, as this container sees it
      ACE_GATEWAY_URL: ${ACE_GATEWAY_URL:-http://127.0.0.1:8001}
      ACE_GATEWAY_INTERNAL_URL: http://gateway:8000
      ACE_ADMIN_PASSWORD: ${ACE_ADMIN_PASSWORD:-}
      ACE_ADMIN_TOKEN: ${ACE_ADMIN_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["control:/home/ace"] # backups
    healthcheck: *ready
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }

  gateway:
    <<: *role
    build: { context: ., target: gateway }
    command: [gateway, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *bus
      ACE_CORS_ORIGINS: ${ACE_CORS_ORIGINS:-}
      ACE_STORED_RESPONSES_HOURS: ${ACE_STORED_RESPONSES_HOURS:-}
      ACE_STORED_RESPONSES_MB: ${ACE_STORED_RESPONSES_MB:-}
    deploy: { replicas: 2 }
    ports: ["127.0.0.1:8001-8002:8000"] # one for each replica
    healthcheck: *ready

  worker:
    <<: *worker
    hostname: worker # its name in the fleet
    build:
      context: .
      target: worker
      args: { PIP_EXTRA_INDEX_URL: "https://download.pytorch.org/whl/cpu" }

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    hostname: worker-gpu
    build: { context: ., target: worker }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  postgres:
  control:
  worker:
