# shellcheck shell=bash
# The stage `image`: the appliance, every host and the NixOS tests, built with the stand-in cache and booted.

check_image() {
  local work=$1 answer file tests=()
  say 'the main job, on the flashed image'
  answer=$(with_scratch_folder appliance boot_appliance -- brood run base -- python3 -c 'print(6*7)' </dev/null)
  [[ $answer == 42 ]] || die "the appliance answered '$answer'"

  say "each host in hosts/ and templates/fleet, and the flake's packages"
  build_outputs checks.x86_64-linux.{hosts,fleet,brood-roll-out} >/dev/null

  for file in "$REPO"/tests/nixos/cases/*.nix; do
    tests+=("checks.x86_64-linux.nixos-$(basename "$file" .nix).emulated")
  done
  say 'the NixOS tests, two at a time'
  build_outputs "${tests[@]}" >/dev/null
  skip "$work" "Grafana in the fleet's NixOS test, since Debian has none to stand in for it"
}
