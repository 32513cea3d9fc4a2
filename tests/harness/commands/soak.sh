# shellcheck shell=bash
# `./dev soak`. The code of the plain soak is in tests/bench, and that of the soak with faults in tests/soak.

# dev_soak WORK [--faults] [OPTION...]
dev_soak() {
  local work=$1
  shift
  make_small_kit "$work/kit"
  if [[ ${1:-} == --faults ]]; then
    add_release "$work/kit"
    soak_with_faults "$work/kit" "${@:2}"
    return
  fi
  # A short history is full by the end of the warm-up.
  echo 'history = 100' >>"$work/kit/install/etc/brood/config.toml"
  boot_lab "$work/kit" -- python3 /src/tests/bench/soak.py "$@" </dev/null
}

# soak_with_faults KIT [--operations N] [--seed N]: boots the lab from one data disk again after each power cut.
soak_with_faults() {
  local kit=$1 kept status
  shift
  kept=$(mktemp -d "$CACHE/soak.XXXXXX")
  mkdir "$kept/share"
  say "the soak's disk and logs are in $kept, which stays unless it passes"
  while true; do
    status=0
    boot_lab "$kit" --disk "$kept/data.img" --share "$kept/share" -- \
      env PYTHONPATH=/src/tests/scenarios python3 /src/tests/soak/main.py "$@" </dev/null 2>"$kept/lab.log" || status=$?
    # The soak writes this file just before it cuts the power, and removes it at the next boot. An old one means
    # that the lab did not come up again.
    [[ $kept/share/power-cut -nt $kept/booted ]] || break
    say 'the power was cut; booting again'
    touch "$kept/booted"
  done
  if ((status)); then
    cat "$kept/lab.log" >&2
    die "the soak failed; its disk and logs are in $kept"
  fi
  as_root rm -rf "$kept"
}
