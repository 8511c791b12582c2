"""From releases to one pool, and to one estimate of the population. All of it is post-processing."""
