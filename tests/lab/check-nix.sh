# shellcheck shell=bash disable=SC2154
# The `nix` stage of `./dev test`.

check_nix() {
  local files
  mapfile -t files < <(tracked '*.nix')
  (cd "$repo" && in_nix nix-instantiate --parse "${files[@]}" >/dev/null)
  if [[ -z ${NIXPKGS:-} ]]; then
    skip 'evaluating the flake, which needs NIXPKGS=DIR; its files were only parsed'
    return
  fi
  say 'evaluating every output of the flake; nothing is built'
  nix flake check --no-build "$repo"
  nix eval --raw "$repo#nixosConfigurations.example" --apply "$(cat "$repo/tests/nix/module.nix")"
}
