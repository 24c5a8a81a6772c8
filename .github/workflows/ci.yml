name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: buildpack-deps:bookworm
      # Tests make network namespaces, and capture their own packets.
      options: --init --privileged
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The checkout belongs to the runner's user, and the tests clone it as root.
      - run: git config --global --add safe.directory '*'
      - run: .ci/run

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Build the C port, as a user would build theirs
        working-directory: conformance/implementations/c
        run: cc -std=c11 -O2 -pthread -o adapter ./*.c
      - name: A right port passes
        id: right
        uses: ./
        with:
          adapter: ./adapter
          working-directory: conformance/implementations/c
          strict: true
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && steps.right.outputs.reports }}
        with:
          name: conformance-reports
          path: ${{ steps.right.outputs.reports }}

      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - name: A planted fault fails
        id: faulty
        uses: ./
        continue-on-error: true
        with:
          adapter: python -m conformance.implementations.mutants.adapter averages
          arguments: --case 'allreduce.star/coordinator/*' -x
      - name: Check both verdicts
        env:
          RIGHT: ${{ steps.right.outputs.verdict }}
          FAULTY: ${{ steps.faulty.outputs.verdict }}
          FAULTY_STEP: ${{ steps.faulty.outcome }}
        run: test "$RIGHT $FAULTY $FAULTY_STEP" = "pass fail failure"

  action-in-a-container:
    runs-on: ubuntu-24.04
    container: buildpack-deps:24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: cc -std=c11 -O2 -pthread -o adapter conformance/implementations/c/*.c
      - uses: ./
        with:
          adapter: ./adapter
          arguments: --case 'frame.*' -n 2
