name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - python: "3.11"
          - python: "3.11"
            options: --oldest
          - python: "3.13"
          - python: "3.13"
            cpu: generic
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.cpu
        run: echo "NUMBA_CPU_NAME=${{ matrix.cpu }}" >> "$GITHUB_ENV"
      - run: .ci/run ${{ matrix.options }}
