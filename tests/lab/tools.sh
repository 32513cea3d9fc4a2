# shellcheck shell=bash disable=SC2154
# The tools root: a Debian 13 tree in which kernels, QEMU and images are built and QEMU and Nix run,
# so that the results do not depend on the machine's own distribution.

tool_packages=(
  build-essential bc bison flex libelf-dev xz-utils linux-source-6.12
  dpkg-dev meson ninja-build pkgconf python3-venv python3-setuptools python3-pip python3-wheel
  libglib2.0-dev zlib1g-dev libfdt-dev libslirp-dev libvdeplug-dev seabios
  busybox-static cpio kmod e2fsprogs xfsprogs erofs-utils umoci skopeo
  nix-bin git ca-certificates shellcheck
)

install_host_packages() {
  local package missing=()
  for package in mmdebstrap debian-archive-keyring bubblewrap build-essential git iproute2 openssl patchelf rsync python3 python3-venv; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  {
    as_root apt-get update &&
      as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
  } >"$cache/apt.log" 2>&1 </dev/null || die "apt-get failed; see $cache/apt.log"
}

# Prints the machine's own rule on a mirror whose index has expired, for the roots that are made from that mirror.
apt_expiry_rule() {
  local checked=true
  eval "$(apt-config shell checked Acquire::Check-Valid-Until/b)"
  echo "Acquire::Check-Valid-Until \"$checked\";"
}

# bootstrap TARGET OPTION...: a root of Debian 13, or of $suite, from the machine's own Debian mirror if it has one.
bootstrap() {
  local target=$1 mirror
  shift
  # shellcheck disable=SC2016 # apt expands these.
  mapfile -t mirror < <(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' |
    grep -Em 1 '^https?://')
  as_root mmdebstrap --mode=root --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --aptopt="$(apt_expiry_rule)" --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$@" "${suite:-trixie}" "$target" "${mirror[@]}"
}

build_tools() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap "$1/root" --variant=apt --include="${tool_packages[*]}" \
    --customize-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --customize-hook='chroot "$1" sh -ec "apt-get update; cd /usr/src; apt-get source --download-only qemu"' \
    --customize-hook='mkdir "$1/src" "$1/nix" "$1/mnt/in"'
}

need_tools() {
  [[ -v tools ]] && return
  install_host_packages
  tools=$(cached tools "$(digest "${tool_packages[@]}" "$(declare -f bootstrap build_tools)")" \
    'the Debian 13 tools root, about 2 minutes' build_tools)/root
}

# in_tools [BWRAP-OPTION...] COMMAND...: runs it in the tools root, with the checkout at /src.
# The cache keeps its own path in there.
in_tools() {
  [[ " $* " == *' --chdir '* ]] || set -- --chdir /src "$@"
  as_root bwrap --die-with-parent --unshare-pid --bind "$tools" / --dev /dev --proc /proc --tmpfs /tmp \
    --ro-bind "$repo" /src --bind "$cache" "$cache" --cap-add ALL --clearenv \
    --setenv PATH /usr/sbin:/usr/bin --setenv HOME /root --setenv LANG C.UTF-8 "$@"
}

# tool_versions PACKAGE...: for cache keys.
tool_versions() { dpkg-query --admindir="$tools/var/lib/dpkg" -W "$@"; }
