"""Speed against peers, as ratios from one run. docs/benchmarks.md has the method and figures."""
