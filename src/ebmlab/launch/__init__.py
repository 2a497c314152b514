"""Run many runs at once, in local workers or on a cluster, and show their progress."""
