# shellcheck shell=bash disable=SC2154,SC2034
# What the lab is made of. Each need_* function sets a variable to a cache entry, building it once.

need_qemu() {
  need_tools
  qemu=$(cached qemu "$(digest "$repo/tests/lab/build-qemu.sh" "$(cd "$tools/usr/src" && echo qemu_*.dsc)")" \
    'QEMU, about 3 minutes' build_qemu)
}
build_qemu() { in_tools tests/lab/build-qemu.sh "$1"; }

# kernel_key PROFILE
kernel_key() {
  local profiles=$repo/guest-kernels/profiles fragments
  mapfile -t fragments < <(sed -n "s|^\.|$profiles/.|p" "$profiles/$1")
  digest "$repo/guest-kernels/build.sh" "${fragments[@]}" "$(tool_versions linux-source-6.12 gcc-14 binutils)"
}

need_kernel() {
  need_tools
  kernel=$(cached kernel "$(kernel_key minimal)" 'the guest kernel, about 4 minutes' build_kernel minimal /tmp/linux)
}

need_full_kernel() {
  need_tools
  full_kernel=$(cached full-kernel "$(kernel_key full)" 'the full guest kernel, about 6 minutes' build_kernel full /tmp/linux)
}

# build_kernel OUT PROFILE FOLDER: builds from a source tree unpacked in FOLDER.
build_kernel() {
  # shellcheck disable=SC2016
  in_tools sh -ec 'mkdir -p "$3"
    tar -C "$3" --strip-components=1 -xf /usr/src/linux-source-6.12.tar.xz
    guest-kernels/build.sh "$3" "guest-kernels/profiles/$2" "$1"' - "$@"
}

lab_packages=(
  systemd systemd-sysv dbus kmod nftables iproute2 procps curl jq strace
  e2fsprogs erofs-utils python3 python3-pytest
  dnsmasq-base conntrack openssl python3-websockets docker-registry
)

# fetch_debian OUT SUITE PATTERN: unpacks a package into OUT/root, without what it depends on.
fetch_debian() {
  mkdir -p "$1/apt/lists/partial"
  apt_expiry_rule >"$1/apt/rules.conf"
  in_tools --ro-bind-try /etc/resolv.conf /etc/resolv.conf --bind "$1/apt" /var/lib/apt --tmpfs /var/cache/apt \
    --setenv APT_CONFIG /var/lib/apt/rules.conf --chmod 1777 /tmp tests/lab/fetch-debian.sh "$1/root" "${@:2}"
  as_root rm -r "$1/apt"
}

# The kernel series that the appliance ships. It is unpacked, since installing it would build an initrd.
host_kernel_package='^linux-image-6\.18\.[0-9]+\+deb13-amd64$'

need_host_kernel() {
  need_tools
  host_kernel=$(cached host-kernel "$(digest "$host_kernel_package")" "the hosts' kernel" \
    fetch_debian trixie-backports "$host_kernel_package")/root
}

# Fetched anew each month.
need_newest_glibc() {
  need_tools
  newest_glibc=$(cached newest-glibc "$(date +%Y-%m)" "Debian's newest glibc" fetch_debian sid '^libc6$')/root
}

need_lab_root() {
  need_host_kernel
  lab_root=$(cached lab-root \
    "$(digest "${lab_packages[@]}" "$host_kernel_package" "$repo/tests/lab/build-root.sh" "$(declare -f build_lab_root)")" \
    "the lab's root disk, about 2 minutes" build_lab_root)
}

build_lab_root() {
  bootstrap "$1/root" --variant=apt --include="${lab_packages[*]}"
  as_root cp -a "$host_kernel"/{boot,usr} "$1/root"
  in_tools tests/lab/build-root.sh "$1"
}

# The image of the template `base`, as an OCI layout made by umoci.
need_base_image() {
  need_tools
  base_image=$(cached base-image "$(digest "$(declare -f build_base_image)")" \
    'a Debian image with Python, about 1 minute' build_base_image)
}

build_base_image() {
  # shellcheck disable=SC2016
  bootstrap "$1/root.tar" --variant=apt --include='python3 python3-pip curl ca-certificates passwd' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash user'
  # shellcheck disable=SC2016
  in_tools --chdir "$1" sh -ec 'umoci init --layout oci
    umoci new --image oci:latest
    umoci raw add-layer --image oci:latest root.tar
    umoci config --image oci:latest --config.cmd bash --config.env LANG=C.UTF-8
    umoci gc --layout oci
    chmod -R a+rX oci
    rm root.tar'
}

# The images python, redis and podman. They are an entry of their own, since they need downloads.
need_debian_images() {
  need_tools
  debian_images=$(cached debian-images "$(digest "$repo/tests/fixtures/debian.sh" "$(declare -f build_debian_images)")" \
    'images of Python, Redis and Podman, about half a minute' build_debian_images)
}

build_debian_images() {
  bootstrap "$1/root" --variant=extract --include='base-files python3 python3-redis redis-server podman crun netavark nftables'
  in_tools tests/fixtures/debian.sh "$1" "$1/root"
  as_root rm -r --one-file-system "$1/root"
}

# All the images and programs that scenarios use.
need_test_images() {
  need_debian_images
  test_images=$(cached test-images "$(digest "$repo/tests/fixtures" "$(basename "$debian_images")")" \
    "the scenarios' images" build_test_images)
}

build_test_images() {
  in_tools tests/fixtures/build.sh "$1"
  as_root cp -al "$debian_images"/* "$1"
}

# The commit that users run. Today's build must open what it stored, and it must serve again after a rollback.
release_commit=$(<"$repo/tests/release/commit")

# A shallow clone lacks it.
has_release_source() { git -C "$repo" cat-file -e "$release_commit^{commit}" 2>/dev/null; }

need_release() {
  has_release_source || die "this clone lacks the released commit $release_commit; run git fetch --unshallow"
  need_cargo
  release=$(cached release "$(digest "$release_commit" "$(declare -f build_release)")" \
    'the released commit, about 4 minutes' build_release)
}

build_release() {
  mkdir "$1/source"
  git -C "$repo" archive "$release_commit:pkgs/brood" | tar -x -C "$1/source"
  cd "$1/source" || return
  export CARGO_TARGET_DIR=$1/source/target
  cargo build --locked --release --workspace --exclude brood-agent --exclude brood-bench
  CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS='-C target-feature=+crt-static' \
    cargo build --locked --release --package brood-agent --target "$target"
  install -D -t "$1/bin" target/release/brood{,-daemon,-net,-zygote} "target/$target/release/brood-agent"
  cp -r units "$1"
  cd "$1" && rm -r source
}
