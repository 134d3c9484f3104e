"""Speed, as ratios measured in one run. Start it with `make bench`."""
