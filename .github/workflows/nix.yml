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
      - run: nix flake check --no-build
      # These build every host, and run the tests in tests/nixos, which flash and boot that image.
      # One at a time, since a test and the whole flake's evaluation do not fit in memory together.
      - name: Build each check
        run: |
          checks=$(nix eval --raw .#checks.x86_64-linux --apply 'all: toString (builtins.attrNames all)')
          for check in $checks; do
            nix build --print-build-logs --no-link ".#checks.x86_64-linux.$check"
          done
