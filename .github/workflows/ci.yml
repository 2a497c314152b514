name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, python: "3.11"}
          - {os: ubuntu-24.04, python: "3.13"}
          - {os: ubuntu-24.04-arm, python: "3.12"}
          - {os: macos-15, python: "3.12"}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHON: python${{ matrix.python }}
      PIP_NO_CACHE_DIR: "1"  # torch's CUDA build nearly fills a runner's disk
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # a test traces the published records to their commits
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run
