# docker compose up --build                 PostgreSQL, the front end, and a worker for each GPU
# docker compose --profile cpu up --build   the same with a CPU worker, on a machine without a GPU
# Both need POSTGRES_PASSWORD and CONVTUNE_TOKEN, in the environment or in .env.
name: convtune

x-database: &database
  CONVTUNE_DATABASE: postgresql://convtune@postgres/convtune
  # Outside the URL, a password needs no escaping.
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}

x-convtune: &convtune
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: {condition: service_healthy}

x-worker: &worker
  <<: *convtune
  command: [worker]
  environment:
    <<: *database
    CONVTUNE_WORKER_HOST: 0.0.0.0
    # The port that the image's health check asks. Further GPUs take 8001 and up.
    CONVTUNE_WORKER_PORT: 8000
  # A worker goes on with its task for 20 s, and then hands it back.
  stop_grace_period: 45s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: convtune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes:
      - data:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, which is closed while the image first sets up the database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, convtune]
      interval: 5s
      start_period: 60s

  frontend:
    <<: *convtune
    build: {context: ., target: frontend}
    command: [serve, --no-worker]
    environment:
      <<: *database
      CONVTUNE_TOKEN: ${CONVTUNE_TOKEN:?set CONVTUNE_TOKEN in .env}
      CONVTUNE_READ_TOKEN: ${CONVTUNE_READ_TOKEN:-}
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000

  gpu-worker:
    <<: *worker
    # The empty name is the profile in force when none is chosen.
    profiles: ["", gpu]
    build:
      context: .
      target: gpu
      args:
        CUDA: ${CUDA:-cuda13}
    volumes:
      - kernels:/cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu-worker:
    <<: *worker
    profiles: [cpu]
    build: {context: ., target: frontend}

volumes:
  data:
  kernels:
