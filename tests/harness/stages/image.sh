# shellcheck shell=bash
# The stage `image`: the appliance, every host and the NixOS tests, built with the stand-in cache and booted.

# Prints a folder with the E2B SDKs and pytest, for the stand-in's Python. nixpkgs' own SDK is older than any that works.
need_clients_for_stand_in() {
  local stand_in requirements=$REPO/tests/clients/requirements.txt
  stand_in=$(need_stand_in)
  cached stand-in-clients "$(digest "$requirements" "${stand_in#"$CACHE/"}")" "the SDKs for the stand-in's Python" \
    install_clients_for_stand_in "$stand_in" "$requirements"
}

install_clients_for_stand_in() { in_stand_in_online "$2" python3 -m pip install --target "$1" --requirement "$3"; }

check_first_call() {
  local clients
  clients=$(need_clients_for_stand_in)
  with_scratch_folder appliance boot_image --beside -- \
    env PYTHONPATH="$clients" python3 -B -m pytest -p no:cacheprovider -q tests/first-call </dev/null
}

check_image() {
  local work=$1 file tests=()
  say 'the getting-started path, from the flashed image to the SDK on another machine'
  check_first_call

  say "each host in hosts/ and templates/fleet, the installer, and the flake's packages"
  build_outputs checks.x86_64-linux.{hosts,fleet,brood-roll-out} installer >/dev/null

  for file in "$REPO"/tests/nixos/cases/*.nix; do
    tests+=("checks.x86_64-linux.nixos-$(basename "$file" .nix).emulated")
  done
  say 'the NixOS tests, two at a time'
  build_outputs "${tests[@]}" >/dev/null
  skip "$work" "Grafana in the fleet's NixOS test, since Debian has none to stand in for it"
}
