services:
  spann:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      SPANN_API_KEY: ${SPANN_API_KEY:?set SPANN_API_KEY to a long random string}
    ports:
      - 127.0.0.1:6333:6333
    volumes:
      - data:/data
    read_only: true
    restart: unless-stopped
    stop_grace_period: 90s

volumes:
  data:
