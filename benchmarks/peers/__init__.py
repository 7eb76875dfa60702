"""Other forecasters and a scorer, for any file of readings. See docs/benchmarks/peers.md."""
