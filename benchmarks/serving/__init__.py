"""The server under load, and against Triton. Start it with `make bench-serving`."""
