# shellcheck shell=bash
# `./dev test`: which stages run, and in what order.
#
# The stage NAME is the function check_NAME, whose one argument is an empty folder to work in. RUN is the folder of the
# whole run. It holds each stage's folder, and RUN/claims, through which two lanes share the scenarios and the news of a
# failure.

# skip WORK REASON: notes something that did not run, for the list at the end.
skip() {
  echo "$2" >>"$1/skipped"
  say "SKIPPED: $2"
}

# in_turn RUN STAGE...: runs those stages, unless the other lane has failed.
in_turn() {
  local run=$1 stage began
  for stage in "${@:2}"; do
    [[ ! -e $run/claims/stop ]] || return 0
    began=$SECONDS
    mkdir "$run/$stage"
    "check_$stage" "$run/$stage"
    say "the stage $stage passed in $((SECONDS - began)) s"
  done
}

# lane RUN LABEL FUNCTION: calls `FUNCTION RUN`, with the label before each line of its output.
lane() {
  local stop=$1/claims/stop
  {
    # A failure ends the other lane too, after its current stage or scenario.
    # shellcheck disable=SC2064 # By the time of the trap, another function's variable may have this name.
    trap "touch ${stop@Q}" EXIT
    "$3" "$1"
    trap - EXIT
  } 2>&1 </dev/null | sed -u "s|^|[$2] |"
}

# side_by_side RUN LABEL FUNCTION OTHER-LABEL OTHER-FUNCTION: runs two lanes at once.
side_by_side() (
  mkdir -p "$1/claims"
  # One lane's failure may be far above the other's last lines.
  trap '(($? == 0)) || say "a check failed; each lane has its own output above"' EXIT
  # As a pipeline, both stay in the foreground, where Ctrl-C reaches them.
  { lane "$1" "$2" "$3" >&3 | lane "$1" "$4" "$5"; } 3>&1
)

# in_two_labs RUN FUNCTION OTHER-FUNCTION: runs two lanes that each boot labs, at once if they fit.
in_two_labs() {
  # A lab keeps only about 1.3 cores busy, but may use 6 GiB.
  if (($(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo) >= 13 << 20)); then
    side_by_side "$1" 'lab 1' "$2" 'lab 2' "$3"
  else
    say 'one lab at a time, for lack of memory'
    mkdir -p "$1/claims"
    "$2" "$1" </dev/null
    "$3" "$1" </dev/null
  fi
}

checks_without_a_lab() { in_turn "$1" lint unit interpreter alerts kernel nix docs; }

# With an empty cache, this lane downloads while the other compiles.
builds_then_fleet() {
  make_scenario_kit "$1"
  in_turn "$1" fleet
}

api_and_power_then_scenarios() {
  in_turn "$1" api power
  scenarios_from_the_start "$1"
}

clients_then_scenarios() {
  in_turn "$1" clients
  scenarios_from_the_end "$1"
}

usual_stages() {
  side_by_side "$1" code checks_without_a_lab labs builds_then_fleet
  in_two_labs "$1" api_and_power_then_scenarios clients_then_scenarios
}

slow_stages() {
  local run=$1
  in_turn "$run" same-kernel full-kernel host-kernels programs
  if [[ ${E2B:-} ]]; then
    in_turn "$run" e2b
  else
    skip "$run" "the stage e2b, which runs E2B's own tests: it needs E2B=DIR, a checkout of e2b-dev/E2B"
  fi
  if [[ ${NIXPKGS:-} ]]; then
    in_turn "$run" image
  else
    skip "$run" 'the stage image, which builds and boots the appliance and runs the NixOS tests: it needs NIXPKGS=DIR'
  fi
}

skip_slow_stages() {
  local run=$1
  skip "$run" 'the stage same-kernel, which builds the guest kernel twice and compares the two: it needs --all'
  skip "$run" 'the stage full-kernel, which builds that guest kernel, and runs Podman and an update on it: it needs --all'
  skip "$run" 'the stage host-kernels, which resumes sandboxes on another host kernel: it needs --all'
  skip "$run" 'the stage programs, which runs Chromium and PostgreSQL in a sandbox: it needs --all'
  skip "$run" "the stage e2b, which runs E2B's own tests: it needs --all and E2B=DIR, a checkout of e2b-dev/E2B"
  skip "$run" 'the stage image, which builds and boots the appliance and runs the NixOS tests: it needs --all and NIXPKGS=DIR'
}

# dev_test RUN [--all | STAGE...]
dev_test() {
  local run=$1 stage reason
  shift
  if (($# == 0)); then
    usual_stages "$run"
    skip_slow_stages "$run" 2>/dev/null
  elif [[ $1 == --all ]]; then
    (($# == 1)) || die 'give test either --all or stages'
    usual_stages "$run"
    slow_stages "$run"
  else
    for stage; do declare -F "check_$stage" >/dev/null || die "test has no stage $stage"; done
    in_turn "$run" "$@"
  fi
  say 'every stage that ran has passed'
  find "$run" -maxdepth 2 -name skipped -exec cat {} + | while read -r reason; do say "SKIPPED: $reason"; done
}
