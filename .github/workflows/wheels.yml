# This workflow has not been run. actionlint checks it, and cibuildwheel accepts its settings, which
# are in pyproject.toml. No wheel has been built or tested on macOS, on ARM or with musl.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: Build and test on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        # Each processor has a runner of its own, so that every wheel is tested where it is built.
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "cibuildwheel==4.*"
      - run: python -m cibuildwheel --output-dir wheelhouse
      - name: Run the quickstart on the oldest Python too
        run: |
          wheel=$(find wheelhouse -name '*.whl' ! -name '*musllinux*')
          python -m pip install "${wheel}[view]"
          python tests/install/first_use.py compiled
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
