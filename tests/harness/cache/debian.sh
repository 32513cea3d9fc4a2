# shellcheck shell=bash
# Debian roots and packages. Kernels, QEMU and images are built in the tools root, and QEMU and Nix run there, so
# that the results do not depend on the machine's own distribution.

# Prints the machine's own rule on a mirror whose index has expired, for the roots that are made from that mirror.
apt_expiry_rule() {
  local checked=true
  eval "$(apt-config shell checked Acquire::Check-Valid-Until/b)"
  echo "Acquire::Check-Valid-Until \"$checked\";"
}

# bootstrap SUITE TARGET OPTION...: makes a Debian root, from the machine's own Debian mirror if it has one.
bootstrap() {
  local suite=$1 target=$2 mirror
  shift 2
  # shellcheck disable=SC2016 # apt expands these.
  mapfile -t mirror < <(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' |
    grep -Em 1 '^https?://')
  as_root mmdebstrap --mode=root --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --aptopt="$(apt_expiry_rule)" --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$@" "$suite" "$target" "${mirror[@]}"
}

# in_root ROOT [BWRAP-OPTION...] COMMAND...: runs the command in that root, with the checkout at /src.
# The cache keeps its own path in there.
in_root() {
  local root=$1
  shift
  [[ " $* " == *' --chdir '* ]] || set -- --chdir /src "$@"
  as_root bwrap --die-with-parent --unshare-pid --bind "$root" / --dev /dev --proc /proc --tmpfs /tmp \
    --ro-bind "$REPO" /src --bind "$CACHE" "$CACHE" --cap-add ALL --clearenv \
    --setenv PATH /usr/sbin:/usr/bin --setenv HOME /root --setenv LANG C.UTF-8 "$@"
}

need_tools() {
  local entry packages=(
    build-essential bc bison flex libelf-dev xz-utils linux-source-6.12
    dpkg-dev meson ninja-build pkgconf python3-venv python3-setuptools python3-pip python3-wheel
    libglib2.0-dev zlib1g-dev libfdt-dev libslirp-dev libvdeplug-dev seabios
    busybox-static cpio kmod e2fsprogs xfsprogs erofs-utils umoci skopeo
    nix-bin git ca-certificates shellcheck
  )
  entry=$(cached tools "$(digest "${packages[@]}" "$(declare -f bootstrap build_tools)")" \
    'the Debian 13 tools root, about 2 minutes' build_tools "${packages[@]}")
  echo "$entry/root"
}

# build_tools OUT PACKAGE...
build_tools() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap trixie "$1/root" --variant=apt --include="${*:2}" \
    --customize-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --customize-hook='chroot "$1" sh -ec "apt-get update; cd /usr/src; apt-get source --download-only qemu"' \
    --customize-hook='mkdir "$1/src" "$1/nix" "$1/mnt/in"'
}

# in_tools [BWRAP-OPTION...] COMMAND...
in_tools() {
  local tools
  tools=$(need_tools)
  in_root "$tools" "$@"
}

# tool_versions PACKAGE...: prints their versions in the tools root, for cache keys.
tool_versions() {
  local tools
  tools=$(need_tools)
  dpkg-query --admindir="$tools/var/lib/dpkg" -W "$@"
}

# fetch_debian OUT SUITE PATTERN: unpacks a package into OUT/root, without what it depends on.
fetch_debian() {
  local out=$1
  mkdir -p "$out/apt/lists/partial"
  apt_expiry_rule >"$out/apt/rules.conf"
  in_tools --ro-bind-try /etc/resolv.conf /etc/resolv.conf --bind "$out/apt" /var/lib/apt --tmpfs /var/cache/apt \
    --setenv APT_CONFIG /var/lib/apt/rules.conf --chmod 1777 /tmp \
    tests/harness/cache/recipes/fetch-debian.sh "$out/root" "${@:2}"
  as_root rm -r "$out/apt"
}

# need_debian_package NAME KEY SUITE PATTERN: prints a folder with the files of that one package.
need_debian_package() {
  local entry
  entry=$(cached "$1" "$2" "$1 from Debian" fetch_debian "$3" "$4")
  echo "$entry/root"
}
