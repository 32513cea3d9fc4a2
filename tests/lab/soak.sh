# shellcheck shell=bash disable=SC2154
# The soak with faults, whose code is in tests/soak.

# soak_with_faults [--operations N] [--seed N]: boots the lab from one data disk again after each power cut.
soak_with_faults() {
  need_release
  need_lab
  local work status
  work=$(mktemp -d "$cache/soak.XXXXXX")
  # shellcheck disable=SC2034 # lab reads lab_disk.
  local lab_disk=$work/data.img
  mkdir "$work/share"
  say "the soak's disk and logs are in $work, which stays unless it passes"
  while true; do
    status=0
    lab --share "$work/share" -- env PYTHONPATH=/src/tests/scenarios python3 /src/tests/soak/main.py "$@" \
      </dev/null 2>"$work/lab.log" || status=$?
    # The soak writes this file just before it cuts the power, and removes it at the next boot. An old one means
    # that the lab did not come up again.
    [[ $work/share/power-cut -nt $work/booted ]] || break
    say 'the power was cut; booting again'
    touch "$work/booted"
  done
  if ((status)); then
    cat "$work/lab.log" >&2
    die "the soak failed; its disk and logs are in $work"
  fi
  as_root rm -rf "$work"
}
