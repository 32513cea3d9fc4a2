# shellcheck shell=bash
# Builds the flake's outputs with no binary cache: Debian's programs stand in for nixpkgs' third-party packages.
# tests/stand_in does the filling, and docs/stand-in.md explains it.

# Prints the stand-in's root, whose /nix is its store.
need_stand_in() {
  [[ -f ${NIXPKGS:-}/flake.nix ]] || die 'this needs NIXPKGS=DIR, a folder with the nixpkgs of flake.lock'
  # These fill the store and boot the image. The filler installs the rest as it needs it.
  local packages=(nix-bin git passwd ca-certificates patchelf python3 python3-pip python3-pyelftools
    mtools openssh-client ovmf-generic)
  local qemu host_kernel key entry
  qemu=$(need_qemu)
  host_kernel=$(need_host_kernel)
  # What Nix has built depends on the stand-ins without naming them, so other stand-ins get another store.
  key=$(digest "$REPO/tests/stand_in" "${qemu#"$CACHE/"}" "${host_kernel#"$CACHE/"}" "${packages[@]}" \
    "$(declare -f build_stand_in)")
  entry=$(cached stand-in "$key" "a root for the stand-in cache, about 1 minute" build_stand_in "${packages[@]}")
  echo "$entry/root"
}

# build_stand_in OUT PACKAGE...: Debian's next release is the nearest to nixos-unstable.
build_stand_in() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap forky "$1/root" --variant=apt --include="${*:2}" \
    --dpkgopt=force-unsafe-io --aptopt='APT::Install-Recommends "false"' --aptopt='Acquire::Languages "none"' \
    --customize-hook='sed -i "p; s/^deb /deb-src /" "$1/etc/apt/sources.list"' \
    --customize-hook='mkdir "$1/src" "$1/nix" "$1/mnt/in"' \
    --customize-hook='printf "#!/bin/sh\nexit 101\n" | install /dev/stdin "$1/usr/sbin/policy-rc.d"' \
    --customize-hook='chroot "$1" sh -ec "groupadd --system nixbld
      for number in 1 2 3 4 5 6 7 8; do useradd --system --gid nixbld --groups nixbld nixbld\$number; done"'
}

# in_stand_in STAND-IN [BWRAP-OPTION...] COMMAND...: runs the command in that root, where the checkout keeps its path.
in_stand_in() {
  local stand_in=$1
  local settings='experimental-features = nix-command flakes
substituters =
sandbox = true
sandbox-fallback = false
build-users-group = nixbld
system-features = nixos-test big-parallel
max-jobs = 2
fsync-metadata = false
warn-dirty = false'
  # /tmp comes first, since the checkout or the cache may lie within it.
  local folders=(--bind "$stand_in/tmp" /tmp --bind "$CACHE" "$CACHE" --ro-bind "$REPO" "$REPO")
  # Git lets root read a checkout that belongs to SUDO_UID.
  in_root "$stand_in" "${folders[@]}" --setenv SUDO_UID "$(stat -c %u "$REPO")" \
    --setenv NIX_CONFIG "$settings" "${@:2}"
}

# in_stand_in_online STAND-IN [BWRAP-OPTION...] COMMAND...: with this machine's way to the package indexes.
in_stand_in_online() {
  in_stand_in "$1" --ro-bind-try /etc/resolv.conf /etc/resolv.conf --ro-bind-try /etc/pip.conf /etc/pip.conf \
    --ro-bind /etc/ssl/certs/ca-certificates.crt /mnt/machine.crt \
    --setenv SSL_CERT_FILE /mnt/machine.crt --setenv PIP_CERT /mnt/machine.crt "${@:2}"
}

# offline_nix STAND-IN ARGUMENT...
offline_nix() {
  # bwrap covers parts of /proc, and the kernel would then refuse Nix's sandbox a /proc of its own.
  in_stand_in "$1" --unshare-net unshare --mount-proc nix --offline "${@:2}" </dev/null
}

# fill_stand_in STAND-IN DERIVATION...: gives the store what those need from third parties. Only this step has a network.
fill_stand_in() {
  local stand_in=$1 tools qemu host_kernel node
  tools=$(need_tools)
  qemu=$(need_qemu)
  host_kernel=$(need_host_kernel)
  node=$(need_from_conda node nodejs=22)
  [[ $node ]] || die 'this needs micromamba, to fetch the stand-in for Node.js'
  in_stand_in_online "$stand_in" --chdir /src/tests flock /nix/filling.lock unshare --mount-proc \
    python3 -B -m stand_in --qemu "$qemu" --host-kernel "$host_kernel" --node "${node%/bin}" \
    --linux-source "$tools/usr/src/linux-source-6.12.tar.xz" "${@:2}" >&2 </dev/null
}

# add_nixpkgs_to_stand_in OUT STAND-IN
add_nixpkgs_to_stand_in() {
  in_stand_in "$2" --ro-bind "$NIXPKGS" /mnt/in nix store add --name source /mnt/in >"$1/path"
}

# derivations_of STAND-IN OUTPUT...: prints those of this flake, with NIXPKGS for its nixpkgs.
derivations_of() {
  local stand_in=$1 nixpkgs output
  shift
  nixpkgs=$(cached stand-in-nixpkgs "$(digest "${stand_in#"$CACHE/"}" "$(nixpkgs_key)")" \
    "a copy of NIXPKGS in the stand-in's store" add_nixpkgs_to_stand_in "$stand_in")
  # Each has an evaluation of its own, since Nix frees little of the memory that a system takes.
  for output; do
    offline_nix "$stand_in" --quiet --quiet --quiet path-info --derivation --no-write-lock-file \
      --override-input nixpkgs "path:$(<"$nixpkgs/path")" "$REPO#$output"
  done
}

# build_outputs OUTPUT...: prints their paths within the stand-in's root.
build_outputs() {
  (($#)) || die 'build needs an output of the flake, such as appliance'
  local stand_in listed derivations features=()
  # NixOS's tests ask for KVM even where they are emulated. Nothing else may.
  [[ $* != *.nixos-* ]] || features=(--extra-system-features kvm)
  stand_in=$(need_stand_in)
  say "evaluating $*"
  listed=$(derivations_of "$stand_in" "$@")
  mapfile -t derivations <<<"$listed"
  say 'standing in for third-party packages'
  fill_stand_in "$stand_in" "${derivations[@]}"
  say "building $*"
  offline_nix "$stand_in" build --no-link --print-out-paths --keep-going "${features[@]}" "${derivations[@]/%/^out}"
}
