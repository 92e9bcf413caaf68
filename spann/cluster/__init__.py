"""SPANN applied twice: partitions on shards, and a router that asks only a few of them."""
