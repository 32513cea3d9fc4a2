# shellcheck shell=bash disable=SC2154
# Builds the flake's outputs with no binary cache: Debian's programs stand in for nixpkgs' third-party packages.
# tests/stand_in does the filling, and docs/stand-in.md explains it.

stand_in_settings='experimental-features = nix-command flakes
substituters =
sandbox = true
sandbox-fallback = false
build-users-group = nixbld
system-features = nixos-test kvm big-parallel
max-jobs = 2
fsync-metadata = false
warn-dirty = false'

# bwrap covers parts of /proc, and the kernel then refuses Nix's sandbox a /proc of its own.
with_whole_proc=(unshare --mount-proc)

# What fills the store, and what boots the image. The filler installs the rest as it needs it.
stand_in_packages=(nix-bin git passwd ca-certificates patchelf python3 python3-pip python3-pyelftools
  mtools openssh-client ovmf-generic)

# Debian's next release is the nearest to nixos-unstable.
build_stand_in() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  suite=forky bootstrap "$1/root" --variant=apt --include="${stand_in_packages[*]}" \
    --dpkgopt=force-unsafe-io --aptopt='APT::Install-Recommends "false"' --aptopt='Acquire::Languages "none"' \
    --customize-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --customize-hook='mkdir "$1/src" "$1/nix" "$1/mnt/in"' \
    --customize-hook='printf "#!/bin/sh\nexit 101\n" | install /dev/stdin "$1/usr/sbin/policy-rc.d"' \
    --customize-hook='chroot "$1" sh -ec "groupadd --system nixbld
      for number in 1 2 3 4 5 6 7 8; do useradd --system --gid nixbld --groups nixbld nixbld\$number; done"'
}

# What Nix has built depends on the stand-ins without naming them, so other stand-ins get another store.
need_stand_in() {
  [[ -v stand_in ]] && return
  [[ -f ${NIXPKGS:-}/flake.nix ]] || die 'this needs NIXPKGS=DIR, a folder with the nixpkgs of flake.lock'
  need_qemu
  need_host_kernel
  local key sources
  mapfile -t sources < <(find "$repo/tests/stand_in" -type f -not -name '*.pyc' | LC_ALL=C sort)
  key=$(digest "${sources[@]}" "$(basename "$qemu")" "$host_kernel_package" "${stand_in_packages[@]}" \
    "$(declare -f build_stand_in)")
  stand_in=$(cached stand-in "$key" "a root for the stand-in cache, about 1 minute" build_stand_in)
}

# in_stand_in [BWRAP-OPTION...] COMMAND...: runs it in the stand-in's root, where the checkout keeps its path.
in_stand_in() {
  # Git lets root read a checkout that belongs to SUDO_UID.
  tools=$stand_in/root in_tools --ro-bind "$repo" "$repo" --setenv SUDO_UID "$(stat -c %u "$repo")" \
    --setenv NIX_CONFIG "$stand_in_settings" --bind "$stand_in/root/tmp" /tmp "$@"
}

# fill_stand_in DERIVATION...: gives the store what those need from third parties. Only this step has a network.
fill_stand_in() {
  local machine=(--ro-bind-try /etc/resolv.conf /etc/resolv.conf --ro-bind-try /etc/pip.conf /etc/pip.conf
    --ro-bind /etc/ssl/certs/ca-certificates.crt /mnt/machine.crt
    --setenv SSL_CERT_FILE /mnt/machine.crt --setenv PIP_CERT /mnt/machine.crt)
  in_stand_in "${machine[@]}" --chdir /src/tests flock /nix/filling.lock "${with_whole_proc[@]}" python3 -B -m stand_in --qemu "$qemu" \
    --host-kernel "$host_kernel" --linux-source "$tools/usr/src/linux-source-6.12.tar.xz" "$@" >&2 </dev/null
}

offline_nix() { in_stand_in --unshare-net "${with_whole_proc[@]}" nix --offline "$@" </dev/null; }

add_nixpkgs_to_stand_in() {
  in_stand_in --ro-bind "$NIXPKGS" /mnt/in nix store add --name source /mnt/in >"$1/path"
}

# derivations_of OUTPUT...: of this flake, with NIXPKGS for its nixpkgs.
derivations_of() {
  local nixpkgs output
  nixpkgs=$(cached stand-in-nixpkgs "$(digest "$(basename "$stand_in")" "$(nixpkgs_key)")" \
    "a copy of NIXPKGS in the stand-in's store" add_nixpkgs_to_stand_in)
  # One evaluation each, since Nix frees little of the memory that a system takes.
  for output; do
    offline_nix --quiet --quiet --quiet path-info --derivation --no-write-lock-file \
      --override-input nixpkgs "path:$(<"$nixpkgs/path")" "$repo#$output"
  done
}

# build OUTPUT...: prints their paths. The store is the folder root/nix of the stand-in's entry in the cache.
build() {
  (($#)) || die 'build needs an output of the flake, such as appliance'
  need_stand_in
  local listed derivations
  say "evaluating $*"
  listed=$(derivations_of "$@")
  mapfile -t derivations <<<"$listed"
  say 'standing in for third-party packages'
  fill_stand_in "${derivations[@]}"
  say "building $*"
  offline_nix build --no-link --print-out-paths --keep-going "${derivations[@]/%/^out}"
}
