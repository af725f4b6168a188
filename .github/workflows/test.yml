name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: |
          rustup toolchain install stable --profile minimal
          rustup default stable
      - name: Install the Metal emulator's tools
        if: matrix.os == 'ubuntu-24.04'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends clang-19 libclang-rt-19-dev libblas3
      - name: List the devices
        run: cargo run --locked -- devices
      # On macOS this includes the conformance suite on the runner's virtual GPU and on Core ML.
      - name: Test
        run: cargo test --locked --no-fail-fast
      - name: Test the Metal kernels on the emulator
        if: matrix.os == 'ubuntu-24.04'
        run: cargo test --locked --lib -- --ignored backend::metal
      # A hosted runner's virtual GPU has no matrix units, so only this step compiles their kernels.
      - name: Compile every Metal kernel with Apple's compiler
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: |
          xcrun --sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          cargo test --locked --lib -- --ignored backend::metal::source_tests
      - name: Test the BLAS library from C
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: |
          cargo build --locked
          cc -std=c99 -Wall -Wextra -Werror -Icrates/gemmux-blas/include crates/gemmux-blas/tests/linked.c \
            -Ltarget/debug -Wl,-rpath,"$PWD/target/debug" -lgemmux_blas -o target/linked
          test "$(GEMMUX_DEVICE=cpu target/linked)" = ok
      - name: Write a report
        if: ${{ !cancelled() }}
        run: cargo run --locked -- check --quick --report gemmux-report.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-${{ matrix.os }}
          path: gemmux-report.json

  python:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: '3.12'
      - name: Build and install the package
        run: |
          rustup toolchain install stable --profile minimal
          rustup default stable
          pip install pytest hypothesis ml_dtypes safetensors threadpoolctl torch mlx ./crates/gemmux-python
      - name: Test
        working-directory: crates/gemmux-python
        run: pytest -q -rs tests/test_{apple,numpy,carriers,host,weights,pack,torch}.py
