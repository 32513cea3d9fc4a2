# shellcheck shell=bash disable=SC2154
# Debian 13's Nix, with its store in the cache.

nix_settings='experimental-features = nix-command flakes
build-users-group =
sandbox = false
warn-dirty = false'

# in_nix [BWRAP-OPTION...] COMMAND...: the checkout, the current folder and /tmp keep their paths.
in_nix() {
  need_tools
  mkdir -p "$cache/nix"
  local shared=(--bind /tmp /tmp --bind "$repo" "$repo" --ro-bind-try /etc/resolv.conf /etc/resolv.conf)
  [[ $PWD == / ]] || shared+=(--bind "$PWD" "$PWD")
  # Git lets root read a checkout that belongs to SUDO_UID.
  in_tools --setenv SUDO_UID "$(stat -c %u "$repo")" "${shared[@]}" --bind "$cache/nix" /nix --chdir "$PWD" \
    --setenv NIX_CONFIG "$nix_settings" --setenv XDG_CACHE_HOME /nix/cache "$@"
}

# Adding the tree takes a while, and a store path then evaluates without being copied again.
add_nixpkgs() {
  in_nix --ro-bind "$NIXPKGS" /mnt/in nix store add --name source /mnt/in >"$1/path"
}

# Changes whenever a file of NIXPKGS does.
nixpkgs_key() { find "$NIXPKGS/" -printf '%P %s %T@\n' | sha256sum | cut -c1-16; }

# For a flake that takes nixpkgs from one of its inputs, $nixpkgs_input is the path to it.
nix() {
  local override=()
  if [[ ${NIXPKGS:-} ]]; then
    [[ -f $NIXPKGS/flake.nix ]] || die "NIXPKGS is $NIXPKGS, which has no flake.nix"
    case "${1:-} ${2:-}" in
    'flake '@(check|show|metadata|archive) | 'derivation show' | @(build|eval|develop|run|shell|path-info|repl)' '*)
      need_tools
      override=(--no-write-lock-file --override-input "${nixpkgs_input:-nixpkgs}"
        "path:$(cat "$(cached nixpkgs "$(nixpkgs_key)" 'a store copy of NIXPKGS' add_nixpkgs)/path")")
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
