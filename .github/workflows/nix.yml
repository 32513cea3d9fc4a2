name: nix

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
      - name: Make room for two kernels and the disk images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
      # It also lets builds use /dev/kvm.
      - uses: cachix/install-nix-action@v31
      - run: nix build --print-build-logs .#appliance .#installer
      # It builds every host, and runs the tests in tests/nixos, which flash and boot that image.
      # One at a time, since a test takes 6 GiB and one of them measures time.
      - run: nix flake check --print-build-logs --max-jobs 1
