name: Weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.environment }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { environment: release, python: "3.14" }
          # The newest Python, pytest and Hypothesis, whose private parts the harness uses.
          - { environment: newest, python: "3.x" }
          - { environment: py311, python: "3.11" }
          - { environment: py312, python: "3.12" }
          - { environment: py313, python: "3.13" }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false
      - name: Install what the tests start
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends iproute2 openmpi-bin
          # Chromium's sandbox needs user namespaces, which Ubuntu 24.04 restricts.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install tox tox-uv
      - run: tox run --skip-missing-interpreters=false -e "$ENVIRONMENT"
        env:
          ENVIRONMENT: ${{ matrix.environment }}
