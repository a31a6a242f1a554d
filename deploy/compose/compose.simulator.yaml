# Puts the simulated provider in place of a real upstream, so no key is needed and nothing is spent.
name: servedby-simulator  # Its own volumes, so that simulated data never mixes with real data.

services:
  servedby:
    depends_on: [simulator]
    volumes:
      - ./simulator:/etc/servedby:ro

  simulator:
    build: ../..
    image: servedby-simulator:local
    pull_policy: build
    entrypoint: [python, -m, servedby.simulator]
    command: [--listen, 0.0.0.0:8081]
    healthcheck: {disable: true}  # The image's check is for the proxy.
    read_only: true
    cap_drop: [ALL]
    ports: [127.0.0.1:8081:8081]
