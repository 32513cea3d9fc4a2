# shellcheck shell=bash
# Debian 13's Nix, with its store in the cache.

# in_nix [BWRAP-OPTION...] COMMAND...: the checkout, the current folder and /tmp keep their paths.
in_nix() {
  local settings='experimental-features = nix-command flakes
build-users-group =
sandbox = false
warn-dirty = false'
  local shared=(--bind /tmp /tmp --bind "$REPO" "$REPO" --ro-bind-try /etc/resolv.conf /etc/resolv.conf)
  [[ $PWD == / ]] || shared+=(--bind "$PWD" "$PWD")
  mkdir -p "$CACHE/nix"
  # Git lets root read a checkout that belongs to SUDO_UID.
  in_tools --setenv SUDO_UID "$(stat -c %u "$REPO")" "${shared[@]}" --bind "$CACHE/nix" /nix --chdir "$PWD" \
    --setenv NIX_CONFIG "$settings" --setenv XDG_CACHE_HOME /nix/cache "$@"
}

# Prints a key that changes whenever a file of NIXPKGS does.
nixpkgs_key() { find "$NIXPKGS/" -printf '%P %s %T@\n' | sha256sum | cut -c1-16; }

# Prints the store path of NIXPKGS. Adding the tree takes a while, and that path then evaluates without another copy.
need_nixpkgs() {
  local entry
  entry=$(cached nixpkgs "$(nixpkgs_key)" 'a store copy of NIXPKGS' add_nixpkgs)
  cat "$entry/path"
}

add_nixpkgs() { in_nix --ro-bind "$NIXPKGS" /mnt/in nix store add --name source /mnt/in >"$1/path"; }

# nix_replacing INPUT ARGUMENT...: runs Nix. With NIXPKGS set, that tree replaces the flake's input of this name.
nix_replacing() {
  local input=$1 override=() nixpkgs
  shift
  if [[ ${NIXPKGS:-} ]]; then
    [[ -f $NIXPKGS/flake.nix ]] || die "NIXPKGS is $NIXPKGS, which has no flake.nix"
    case "${1:-} ${2:-}" in
    'flake '@(check|show|metadata|archive) | 'derivation show' | @(build|eval|develop|run|shell|path-info|repl)' '*)
      nixpkgs=$(need_nixpkgs)
      override=(--no-write-lock-file --override-input "$input" "path:$nixpkgs")
      ;;
    esac
  fi
  # Nix's own options must come before those of a program that it runs.
  local ours=()
  while (($#)) && [[ $1 != @(--|-c|--command) ]]; do
    ours+=("$1")
    shift
  done
  in_nix nix "${ours[@]}" "${override[@]}" "$@"
}

nix() { nix_replacing nixpkgs "$@"; }
