# brood-bench, with a small template of its own. `base` is four times the size that the figures are given for, and the
# benchmark could not resize a pool that is declared.
{
  bash,
  brood,
  callPackage,
  coreutils,
  perl,
  python3,
  writeShellApplication,
}:

let
  image = callPackage ./template-image.nix {
    packages = [
      bash
      coreutils
      perl
      python3
    ];
  };
in
writeShellApplication {
  name = "brood-bench-small";
  runtimeInputs = [ brood ];
  text = ''
    for argument; do
      case $argument in
      --template | --template=* | --help | -h) exec brood-bench "$@" ;;
      esac
    done
    template=bench-$$
    brood template build "$template" --image docker-archive:${image} >&2
    trap 'brood template rm "$template" >&2' EXIT
    brood-bench --template "$template" "$@"
  '';
}
