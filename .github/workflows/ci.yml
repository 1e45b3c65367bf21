name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        sessions: [lint types, vllm, regression, rehearse -- --downloads-only, tests]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Make room for PyTorch, in the environment and in the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install 'nox[uv]'
      - run: nox -s ${{ matrix.sessions }}
