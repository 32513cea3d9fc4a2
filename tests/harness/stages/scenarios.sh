# shellcheck shell=bash
# The stage `scenarios`. Two labs take them from opposite ends, and each runs those that the other has not claimed.

# make_scenario_kit RUN: makes RUN/kit.
make_scenario_kit() {
  local run=$1
  make_kit "$run/kit"
  add_next_build "$run/kit"
  if has_release_source; then
    add_release "$run/kit"
  else
    skip "$run" "the scenarios that run the release, since this clone's history lacks the released commit $(release_commit)"
  fi
}

# claim_scenarios RUN [PYTEST-ARGUMENT...]
claim_scenarios() {
  local run=$1
  [[ ! -e $run/claims/stop ]] || return 0
  say scenarios
  boot_lab "$run/kit" --no-pool --share "$run/claims" -- env PYTHONPATH=/src/tests/harness/lab timeout 80m \
    python3 -m pytest -p no:cacheprovider -p claims --claims /share "${@:2}" -v --durations=10 /src/tests/scenarios
}

scenarios_from_the_start() { claim_scenarios "$1"; }

scenarios_from_the_end() { claim_scenarios "$1" --from-end; }

check_scenarios() {
  make_scenario_kit "$1"
  in_two_labs "$1" scenarios_from_the_start scenarios_from_the_end
}
