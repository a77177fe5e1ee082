name: tox

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        environment: [lint, docs, test, cuda, cuda_oldest, ray, py313, oldest, install]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ fromJSON('{"py313":"3.13","cuda":"3.12"}')[matrix.environment] || '3.11' }}
      - run: pip install tox
      - run: tox -e ${{ matrix.environment }} --skip-missing-interpreters false
        env:
          RLCORE_TEST_TIER: full
