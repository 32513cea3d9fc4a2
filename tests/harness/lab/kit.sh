# shellcheck shell=bash
# A kit is a folder with all that a lab boots from. Any number of labs can boot from one, with no cargo and no network.
#
#   qemu/       QEMU and its firmware
#   machine/    the lab's kernel, initramfs and root disk
#   data.img    its /var/lib/brood
#   install/    the files that its initramfs copies over its root: brood's programs and units, and those of guest/
#   images/     its /images
#   scenarios/  its /src/tests/scenarios, with bytecode

# make_kit KIT
make_kit() {
  local base_image
  base_image=$(need_base_image)
  make_kit_with "$1" "$base_image"
}

# make_small_kit KIT: its `base` is the small image, in 256 MiB. Such a lab boots sooner, and holds more sandboxes.
make_small_kit() {
  local small_image
  small_image=$(need_small_image)
  make_kit_with "$1" "$small_image"
  touch "$1/install/etc/lab/small-base"
}

# make_kit_with KIT BASE-IMAGE
make_kit_with() {
  local kit=$1 base_image=$2 machine test_images scenarios qemu kernel binaries data_disk
  # What is downloaded comes first, since `./dev test` compiles for the linters meanwhile.
  machine=$(need_lab_root)
  test_images=$(need_test_images)
  scenarios=$(need_compiled_scenarios "$machine" "$test_images")
  qemu=$(need_qemu)
  kernel=$(need_kernel)
  binaries=$(need_binaries)
  data_disk=$(need_data_disk "$binaries" "$base_image")

  mkdir -p "$kit/images"
  ln -s "$qemu" "$kit/qemu"
  ln -s "$machine" "$kit/machine"
  ln -s "$data_disk" "$kit/data.img"
  ln -s "$base_image/oci" "$kit/images/base"
  ln -s "$test_images" "$kit/images/test"
  ln -s "$scenarios" "$kit/scenarios"
  install_brood "$kit/install" "$binaries" "$kernel"
}

# install_brood ROOT BINARIES KERNEL
install_brood() (
  local root=$1 binaries=$2 kernel=$3 guest=$REPO/tests/harness/lab/guest
  local units=/usr/lib/systemd/system wanted=$1/etc/systemd/system
  umask 022
  install -D -t "$root/usr/bin" "$binaries"/brood{,-daemon,-net,-zygote}
  install -D -t "$root/usr/lib/brood" "$(agent_beside "$binaries")" "$kernel"
  install -D -t "$root/usr/lib/lab" "$guest"/{make-templates,run-command}
  install -D -m 644 -t "$root$units" "$REPO"/pkgs/brood/units/* "$guest"/*.{service,socket}
  install -D -m 644 -t "$root/etc/brood" "$guest/config.toml"
  mkdir -p "$root"/etc/{lab,sysusers.d} "$wanted"/{sockets.target,multi-user.target,brood.service}.wants
  echo 'u brood -' >"$root/etc/sysusers.d/brood.conf"
  ln -s "$units"/brood{,-net,-tcp,-zygote}.socket "$wanted/sockets.target.wants"
  # A socket cannot start while its service runs, so one that was stopped comes back with the daemon.
  ln -s "$units/brood-tcp.socket" "$wanted/brood.service.wants"
  ln -s "$units/lab.service" "$wanted/multi-user.target.wants"
  # Scenarios start registries of their own, one of them on this service's port.
  ln -s /dev/null "$wanted/docker-registry.service"
)

# add_interpreter KIT: gives the kit's labs the template code-interpreter-v1. Each takes minutes longer to start.
add_interpreter() {
  local kit=$1 base_image image data_disk
  base_image=$(dirname "$(readlink "$kit/images/base")")
  image=$(need_interpreter_image)
  data_disk=$(need_data_disk "$kit/install/usr/bin" "$base_image" "$image")
  ln -sf "$data_disk" "$kit/data.img"
  ln -s "$image/oci" "$kit/images/code-interpreter-v1"
}

# add_release KIT: gives the kit's labs the released commit, at /images/release.
add_release() {
  local release
  release=$(need_release)
  ln -s "$release" "$1/images/release"
}

# add_next_build KIT: gives the kit's labs a build to update to, at /images/next. It takes no compiling.
add_next_build() {
  local kit=$1
  rename_kernel "$kit/install/usr/lib/brood/vmlinux" "$kit/renamed-vmlinux"
  make_next_build "$kit/images/next" "$kit/install/usr/bin" "$kit/renamed-vmlinux"
}
