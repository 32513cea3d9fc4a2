# shellcheck shell=bash disable=SC2154
# Building brood, installing it into the lab, and booting that.

target=x86_64-unknown-linux-gnu

need_cargo() { command -v cargo >/dev/null || die 'Rust is not installed; brood needs cargo 1.95 or later'; }

# Cargo goes by modification times, and a checkout renews them all. So it works on a copy, in which a file is
# written only when its content has changed.
cargo_in_workspace() {
  need_cargo
  install_host_packages
  flock "$cache/workspace.lock" rsync --recursive --links --checksum --delete --exclude /target --exclude /fuzz/target \
    "$repo/pkgs/brood/" "$cache/workspace"
  (cd "$cache/workspace" && CARGO_TARGET_DIR=$cache/target cargo "$@")
}

# As on the appliance, the host's programs are linked dynamically and the agent statically.
build_binaries() {
  cargo_in_workspace build --locked --release --workspace --exclude brood-agent &&
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS='-C target-feature=+crt-static' \
      cargo_in_workspace build --locked --release --package brood-agent --target "$target"
}

need_binaries() {
  local log=$cache/cargo.log
  binaries=$cache/target/release
  [[ -e $binaries/brood ]] || say "building brood, about 3 minutes (log: $log)"
  build_binaries >"$log" 2>&1 </dev/null || {
    cat "$log" >&2
    die 'could not build brood'
  }
}

# Another build, for a scenario to update to: unoptimised, on the newest glibc that Debian has, and with the full kernel.
need_next_build() {
  need_full_kernel
  need_newest_glibc
  next_build=$cache/next
  cargo_in_workspace build --quiet --locked
  install -D -s -t "$next_build/bin" "$cache"/target/debug/brood-{daemon,net,zygote}
  install -m 644 -t "$next_build" "$full_kernel/vmlinux"
  install -D -t "$next_build/lib" "$newest_glibc"/usr/lib/x86_64-linux-gnu/{ld-linux-x86-64.so.2,libc.so.6,libm.so.6}
  # In one call, patchelf 0.18 damages the program.
  patchelf --force-rpath --set-rpath /images/next/lib "$next_build"/bin/*
  patchelf --set-interpreter /images/next/lib/ld-linux-x86-64.so.2 "$next_build"/bin/*
}

# The lab's /var/lib/brood: XFS with reflinks. `base` is imported here, outside the emulator, where
# that takes seconds instead of minutes.
need_data_disk() {
  # Keyed by the program that writes it, since no list of its source files stays complete.
  data_disk=$(cached data-disk "$(digest "$(basename "$base_image")" "$(declare -f build_data_disk)" \
    "$binaries/brood-daemon")" "the lab's data disk" build_data_disk)/data.img
}

build_data_disk() {
  # Each build of the daemon makes one. The newest few stay, for labs that are about to boot.
  find "$cache" -maxdepth 1 -name 'data-disk-*' -printf '%T@ %p\0' | sort -zrn | tail -zn +5 | cut -zd ' ' -f 2- |
    as_root xargs -0 rm -rf
  # shellcheck disable=SC2016
  in_tools --ro-bind "$base_image/oci" /images/base --chdir "$1" bash -euc '
    mkdir state
    "$1" import state base oci:/images/base
    {
      printf "%s\n" unused "0 0" "d--700 0 0" "state.db ---600 0 0 state/state.db" "images d--700 0 0"
      for image in state/images/*; do echo "${image##*/} ---600 0 0 $image"; done
      printf "%s\n" $ $
    } >proto
    truncate -s 32G data.img
    mkfs.xfs -q -m reflink=1 -l size=64m -p proto data.img
    rm -r state proto' - "$binaries/brood-daemon"
}

# stage FOLDER [COMMAND...]: the files that the lab's initramfs copies over its root.
stage() {
  local to=$1 guest=$repo/tests/lab/guest
  shift
  install -D -t "$to/usr/bin" "$binaries"/brood{,-daemon,-net,-zygote}
  install -D -t "$to/usr/lib/brood" "$cache/target/$target/release/brood-agent" "$kernel/vmlinux"
  install -D -t "$to/usr/lib/lab" "$guest/run-command"
  install -D -m 644 -t "$to/usr/lib/systemd/system" "$repo"/pkgs/brood/units/* "$guest"/*.{service,socket}
  install -D -m 644 -t "$to/etc/brood" "$guest/config.toml"
  mkdir -p "$to"/etc/{lab,sysusers.d,systemd/system/{sockets.target,multi-user.target,brood.service}.wants}
  echo 'u brood -' >"$to/etc/sysusers.d/brood.conf"
  ln -s /usr/lib/systemd/system/brood{,-net,-tcp,-zygote}.socket "$to/etc/systemd/system/sockets.target.wants"
  # A socket cannot start while its service runs, so one that was stopped comes back with the daemon.
  ln -s /usr/lib/systemd/system/brood-tcp.socket "$to/etc/systemd/system/brood.service.wants"
  ln -s /usr/lib/systemd/system/lab.service "$to/etc/systemd/system/multi-user.target.wants"
  # Scenarios start registries of their own, one of them on this service's port.
  ln -s /dev/null "$to/etc/systemd/system/docker-registry.service"
  if (($#)); then printf '%s\0' "$@"; fi >"$to/etc/lab/command"
}

need_lab() {
  [[ -v data_disk ]] && return
  need_qemu
  need_kernel
  need_lab_root
  need_base_image
  need_test_images
  need_binaries
  need_data_disk
}

# lab [--icount|--numa] [--release] [--share DIR] [--] [COMMAND...]
# With --release, or after need_release, the released commit is at /images/release.
# With $lab_disk set, the data disk is that file in the cache, and keeps its changes.
# With $lab_overlay set, that folder's files go over the lab's root, after brood's own.
# With $lab_tap set, the lab has a network card on that tap.
# With $lab_tsc_khz set, the lab's kernel takes that for its TSC's rate, in place of what it measures.
lab() (
  local options=() mounts=() network=(--unshare-net) share=
  while (($#)); do
    case $1 in
    --icount | --numa) options+=("$1") ;;
    --release) need_release ;;
    --share)
      [[ -d ${2:-} ]] || die "--share needs a folder, and '${2:-}' is not one"
      share=$(realpath "$2")
      shift
      ;;
    --) shift && break ;;
    -*) die "lab has no option $1" ;;
    *) break ;;
    esac
    shift
  done
  (($#)) || options+=(--shell)
  [[ -z ${lab_tsc_khz:-} ]] || options+=(--tsc-khz "$lab_tsc_khz")

  need_lab
  if [[ ${lab_disk:-} ]]; then
    [[ -e $lab_disk ]] || cp --sparse=always "$data_disk" "$lab_disk"
    data_disk=$lab_disk
    options+=(--lasting)
  fi
  run=$(mktemp -d "$cache/run.XXXXXX")
  trap 'as_root rm -rf "$run"' EXIT
  umask 022
  stage "$run/files/install" "$@"
  [[ -z ${lab_overlay:-} ]] || cp -a --remove-destination "$lab_overlay/." "$run/files/install"
  install "$repo/tests/lab/guest/init" "$run/files"
  if [[ $share ]]; then
    touch "$run/files/install/etc/lab/share"
    mounts+=(--bind "$share" /mnt/share)
    options+=(--share /mnt/share)
  fi
  if [[ ${lab_tap:-} ]]; then
    network=(--dev-bind /dev/net/tun /dev/net/tun)
    options+=(--tap "$lab_tap")
  fi
  [[ -z ${next_build:-} ]] || mounts+=(--ro-bind "$next_build" /images/next)
  [[ -z ${release:-} ]] || mounts+=(--ro-bind "$release" /images/release)
  [[ ! -e /dev/kvm ]] || mounts+=(--dev-bind /dev/kvm /dev/kvm)
  # shellcheck disable=SC2016
  in_tools --chdir "$run/files" sh -c '{ cat "$1" && find . | cpio --quiet -o -H newc -R 0:0; } >../initramfs' \
    - "$lab_root/initramfs" </dev/null
  in_tools "${network[@]}" --ro-bind /sys /sys --tmpfs /images "${mounts[@]}" \
    --ro-bind "$base_image/oci" /images/base --ro-bind "$test_images" /images/test \
    python3 tests/lab/machine.py --qemu "$qemu" --root "$lab_root" --data "$data_disk" \
    --images /images --run "$run" "${options[@]}"
)

# beside_lab COMMAND...: runs it on this machine, at full speed and in an empty folder, with no network but a
# fresh lab's API. That is at $BROOD_TEST_URL, and takes $BROOD_TEST_KEY and $BROOD_TEST_ADMIN_KEY.
beside_lab() (
  need_lab
  link=$(mktemp -d "$cache/link.XXXXXX")
  trap 'as_root rm -rf "$link"' EXIT
  mkfifo "$link"/{to,from}-lab
  mkdir "$link/client"
  echo 'nameserver 127.0.0.1' >"$link/resolv.conf"
  lab -- python3 /src/tests/lab/link.py inside <"$link/to-lab" >"$link/from-lab" 2>"$link/log" &
  local status=0
  as_root bwrap --die-with-parent --unshare-net --unshare-pid --dev-bind / / --proc /proc --chdir "$link/client" \
    --ro-bind "$link/resolv.conf" "$(realpath /etc/resolv.conf)" \
    --clearenv --setenv PATH "$PATH" --setenv HOME "$link/client" --setenv LANG C.UTF-8 \
    /usr/bin/python3 "$repo/tests/lab/link.py" outside "$link"/{from,to}-lab "$@" || status=$?
  # Were the link never opened, the lab would wait for it for ever.
  : <>"$link/to-lab" 3<>"$link/from-lab"
  wait $! || status=$?
  ((status == 0)) || cat "$link/log" >&2
  return "$status"
)
