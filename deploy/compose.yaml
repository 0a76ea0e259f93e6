# PostgreSQL and two nodes. See docs/deploying.md.

x-node: &node
  image: ${PGCHIME_IMAGE:-pgchime}
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    PGHOST: postgres
    PGDATABASE: app
    PGUSER: pgchime
    PGPASSWORD: ${PGCHIME_DB_PASSWORD:?choose a password for the role pgchime}
    PGCHIME_TOKEN: ${PGCHIME_TOKEN:?choose a token for the dashboard}
    PGCHIME_LISTEN: 0.0.0.0:8080
  depends_on:
    postgres:
      condition: service_healthy
  # The image has no HTTP client, but it has bash.
  healthcheck:
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/8080 && printf 'GET /readyz HTTP/1.0\r\nHost:localhost\r\n\r\n' >&3 && head -n 1 <&3 | grep -q ' 200 '
    interval: 5s
    timeout: 3s
  # --shutdown-grace (30s), and time to record the runs that it had to end.
  stop_grace_period: 50s
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the superuser}
      PGCHIME_DB_PASSWORD: ${PGCHIME_DB_PASSWORD:?choose a password for the role pgchime}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    volumes:
      - data:/var/lib/postgresql/data
      - ./compose-init.sql:/docker-entrypoint-initdb.d/pgchime.sql:ro
    healthcheck:
      # Over TCP, on which the temporary server of the first start does not listen.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      start_period: 60s
    restart: unless-stopped

  node1:
    <<: *node
    command: [run, --node-name=node1]
    ports: ["127.0.0.1:${NODE1_PORT:-8081}:8080"]

  node2:
    <<: *node
    command: [run, --node-name=node2]
    ports: ["127.0.0.1:${NODE2_PORT:-8082}:8080"]

volumes:
  data:
