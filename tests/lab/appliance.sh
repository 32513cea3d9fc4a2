# shellcheck shell=bash disable=SC2154
# `./dev appliance`, and the stage `image`.

# appliance [--] [COMMAND...]
appliance() (
  [[ ${1:-} != -* || $1 == -- ]] || die "appliance has no option $1"
  [[ ${1:-} != -- ]] || shift
  need_stand_in
  local image kvm=()
  image=$(build appliance)/brood.img
  run=$(mktemp -d "$cache/appliance.XXXXXX")
  trap 'as_root rm -rf "$run"' EXIT
  [[ ! -e /dev/kvm ]] || kvm=(--dev-bind /dev/kvm /dev/kvm)
  say 'flashing and booting the image, about 3 minutes'
  in_stand_in --unshare-net --ro-bind /sys /sys "${kvm[@]}" --setenv TERM "${TERM:-dumb}" \
    python3 -B tests/lab/appliance.py --qemu "$qemu" --image "$image" --run "$run" -- "$@"
)

check_image() {
  local answer file tests=()
  say 'the main job, on the flashed image'
  answer=$(appliance -- brood run base -- python3 -c 'print(6*7)' </dev/null)
  [[ $answer == 42 ]] || die "the appliance answered '$answer'"

  say "each host in hosts/ and templates/fleet, and the flake's packages"
  build checks.x86_64-linux.{hosts,fleet,brood-roll-out} >/dev/null

  for file in "$repo"/tests/nixos/cases/*.nix; do
    tests+=("checks.x86_64-linux.nixos-$(basename "$file" .nix).emulated")
  done
  say 'the NixOS tests, two at a time'
  build "${tests[@]}" >/dev/null
  skip "Grafana in the fleet's NixOS test, since Debian has none to stand in for it"
}
