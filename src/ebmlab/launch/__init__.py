"""Running many runs at once, in local workers or on a cluster, and showing their progress."""
