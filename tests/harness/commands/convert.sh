# shellcheck shell=bash
# `./dev convert`.

dev_convert() {
  local work=$1 binaries
  (($# == 1)) || die "convert has no option $2"
  binaries=$(need_binaries)
  say 'making and converting three images, about 2 minutes'
  in_tools --chdir "$work" python3 /src/tests/bench/convert.py "$binaries/brood-daemon" </dev/null
}
