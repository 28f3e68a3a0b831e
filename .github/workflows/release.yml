# Builds the wheels for x86-64 and ARM, and runs each. A version's tag also gets a draft release on GitHub.
# Nothing goes to PyPI, where the name belongs to another project.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - run: release/build-wheels
      - name: Run each wheel
        run: |
          for prefix in build/release/python3.*; do
            version=${prefix##*python}
            release/check-package "$prefix/bin/python" dist/*-cp"${version/./}"-*.whl
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/

  draft:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: built
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag built/*/*.whl built/ubuntu-24.04/*.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
