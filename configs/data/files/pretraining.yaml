defaults:
  - continual
