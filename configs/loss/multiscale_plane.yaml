# These values suit 2-D points scaled to [-4, 4]. They were chosen on the Swiss roll's validation points.
defaults:
  - multiscale

blur: 0.1
least_blur: 0.05
most_blur: 0.3
contrast: 0.2
chains: 128
