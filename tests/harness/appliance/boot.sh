# shellcheck shell=bash
# `./dev appliance`.

# boot_appliance WORK [--] [COMMAND...]: builds, flashes and boots the image, and runs the command or a shell there.
boot_appliance() {
  local work=$1
  shift
  [[ ${1:-} != -* || $1 == -- ]] || die "appliance has no option $1"
  [[ ${1:-} != -- ]] || shift
  boot_image "$work" -- "$@"
}

# boot_image WORK ARGUMENT...: the arguments are those of boot.py.
boot_image() {
  local work=$1 stand_in qemu image kvm=()
  shift
  stand_in=$(need_stand_in)
  qemu=$(need_qemu)
  image=$(build_outputs appliance)/brood.img
  [[ ! -e /dev/kvm ]] || kvm=(--dev-bind /dev/kvm /dev/kvm)
  say 'flashing and booting the image, about 3 minutes'
  in_stand_in "$stand_in" --unshare-net --ro-bind /sys /sys "${kvm[@]}" --setenv TERM "${TERM:-dumb}" \
    --setenv PYTHONPATH /src/tests/harness/lab \
    python3 -B tests/harness/appliance/boot.py --qemu "$qemu" --image "$image" --run "$work" "$@"
}
