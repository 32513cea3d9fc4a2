# shellcheck shell=bash
# The lab's machine: its QEMU, its kernel and its root disk.

need_qemu() {
  local tools source
  tools=$(need_tools)
  source=$(basename "$tools"/usr/src/qemu_*.dsc)
  cached qemu "$(digest "$REPO/tests/harness/cache/recipes/build-qemu.sh" "$source")" 'QEMU, about 3 minutes' build_qemu
}

build_qemu() { in_tools tests/harness/cache/recipes/build-qemu.sh "$1"; }

# The kernel series that the appliance ships. It is unpacked, since installing it would build an initrd.
need_host_kernel() {
  local package='^linux-image-6\.18\.[0-9]+\+deb13-amd64$'
  need_debian_package host-kernel "$(digest "$package")" trixie-backports "$package"
}

# The folder has what QEMU boots, which is vmlinuz, initramfs and root.img, and the disk's files in root/.
need_lab_root() {
  local host_kernel key packages=(
    systemd systemd-sysv dbus kmod nftables iproute2 procps curl jq strace
    e2fsprogs erofs-utils python3 python3-pytest
    dnsmasq-base conntrack openssl python3-websockets docker-registry
  )
  host_kernel=$(need_host_kernel)
  key=$(digest "${packages[@]}" "${host_kernel#"$CACHE/"}" "$REPO/tests/harness/cache/recipes/build-root.sh" \
    "$(declare -f build_lab_root)")
  cached lab-root "$key" "the lab's root disk, about 2 minutes" build_lab_root "$host_kernel" "${packages[@]}"
}

# build_lab_root OUT HOST-KERNEL PACKAGE...
build_lab_root() {
  bootstrap trixie "$1/root" --variant=apt --include="${*:3}"
  as_root cp -a "$2"/{boot,usr} "$1/root"
  in_tools tests/harness/cache/recipes/build-root.sh "$1"
}

# The lab's root disk, with Debian 13's own kernel series to boot it.
need_older_lab_root() {
  local package='^linux-image-6\.12\.[0-9]+\+deb13-amd64$' lab_root key
  lab_root=$(need_lab_root)
  key=$(digest "$package" "$(basename "$lab_root")" "$REPO/tests/harness/cache/recipes/build-other-kernel.sh")
  cached older-lab-root "$key" 'an older kernel for the lab' build_older_lab_root "$package" "$lab_root"
}

# build_older_lab_root OUT KERNEL-PACKAGE LAB-ROOT
build_older_lab_root() {
  fetch_debian "$1" trixie "$2"
  in_tools tests/harness/cache/recipes/build-other-kernel.sh "$1"
  ln -s "../$(basename "$3")/root.img" "$1"
}

# need_compiled_scenarios LAB-ROOT TEST-IMAGES: prints a copy of tests/scenarios that has the lab's bytecode.
# Under emulation, pytest would spend many seconds of each run on making that.
need_compiled_scenarios() {
  cached compiled-scenarios "$(digest "$REPO/tests/scenarios" "$(basename "$1")")" "the scenarios' bytecode" \
    compile_scenarios "$@"
}

# compile_scenarios OUT LAB-ROOT TEST-IMAGES
compile_scenarios() {
  cp -r "$REPO/tests/scenarios/." "$1"
  # A file that cannot be imported gets no bytecode, and pytest names the mistake in the lab.
  in_root "$2/root" --unshare-net --bind "$1" /src/tests/scenarios --ro-bind "$3" /images/test \
    python3 -m pytest -p no:cacheprovider --collect-only -q /src/tests/scenarios || true
}
