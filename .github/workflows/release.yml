name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
      - name: Make room for two kernels and the disk images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache
      - uses: cachix/install-nix-action@v31
      - run: nix build --print-build-logs --out-link appliance .#appliance
      - run: nix build --print-build-logs --out-link installer .#installer
      - run: bash .github/pack-release.sh appliance installer assets
      - name: Attach them to the tag's release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes 'See CHANGELOG.md.'
          gh release upload "$GITHUB_REF_NAME" assets/* --clobber
