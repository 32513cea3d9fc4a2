# shellcheck shell=bash
# The stage `power`: a lab with two NUMA nodes loses power, and boots again from the same disk.

check_power() {
  local work=$1 faster_tsc
  local lab=(boot_lab "$work/kit" --numa --disk "$work/data.img" --share "$work/share")
  local python=(env PYTHONPATH=/src/tests/scenarios timeout 10m python3)
  make_small_kit "$work/kit"
  mkdir "$work/share"
  say 'a power loss, on a lab with two NUMA nodes'
  # This boot cannot succeed, since the lab stops under it.
  "${lab[@]}" -- "${python[@]}" /src/tests/power/before.py </dev/null 2>"$work/log" ||
    [[ -e $work/share/before.json ]] || die "the lab stopped before its power was cut: $(<"$work/log")"
  # Each boot measures the TSC anew. The next one finds it 500 ppm faster, which is twice what KVM overlooks.
  faster_tsc=$(($(<"$work/share/tsc_khz") * 10005 / 10000))
  "${lab[@]}" --tsc-khz "$faster_tsc" -- "${python[@]}" -m pytest -p no:cacheprovider -v /src/tests/power </dev/null
}
