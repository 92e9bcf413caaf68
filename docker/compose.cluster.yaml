# A router, and two replicas of each half of the sharded index at $SPANN_INDEX.
x-spann: &spann
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    SPANN_API_KEY: ${SPANN_API_KEY:?set SPANN_API_KEY to a long random string}
    SPANN_CLUSTER_KEY: ${SPANN_CLUSTER_KEY:?set SPANN_CLUSTER_KEY to another}
  volumes:
    - ${SPANN_INDEX:?set SPANN_INDEX to the absolute path of a sharded index}:/index:ro
  read_only: true
  restart: unless-stopped
  stop_grace_period: 90s

services:
  router:
    <<: *spann
    command:
      - serve
      - /index
      - --read-only
      - --shard-url=http://part-1a:6333
      - --shard-url=http://part-1b:6333
      - --shard-url=http://part-2a:6333
      - --shard-url=http://part-2b:6333
    ports:
      - 127.0.0.1:6333:6333
  part-1a: &first
    <<: *spann
    command: [serve, /index, --read-only, --part=1/2, --copy-to=/data]
  part-1b: *first
  part-2a: &second
    <<: *spann
    command: [serve, /index, --read-only, --part=2/2, --copy-to=/data]
  part-2b: *second
