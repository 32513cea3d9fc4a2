#!/usr/bin/env bash
# Inside the lab: the main job, then one sandbox from each rung.
set -euo pipefail

show() {
  printf '\n$ %s\n' "$1"
  eval "$1"
}

await_pool() { until brood pool ls | grep -q '^base  *4/4  *1/1'; do sleep 0.2; done; }

brood pool set base --parked 1 >/dev/null
await_pool
show 'brood pool ls'
show "brood run base -- python3 -c 'print(6*7)'"

printf '\nFrom the request until the sandbox can take a command, in ms on the %s clock:\n\n' "$BROOD_LAB_CLOCK"
row='%-18s %13s %11s %8s %12s %10s\n'
# shellcheck disable=SC2059
printf "$row" '' orchestration 'VMM set-up' start 'guest ready' total
for rung in 'cold:cold boot' restore:restore 'parked:parked hand-out' 'hot:hot hand-out'; do
  await_pool
  sandbox=$(brood create base --source "${rung%:*}" --json)
  mapfile -t phases < <(jq '.timings[]' <<<"$sandbox")
  # shellcheck disable=SC2059
  printf "$row" "${rung#*:}" "${phases[@]}"
  brood rm "$(jq -r .id <<<"$sandbox")"
done
[[ $BROOD_LAB_CLOCK == hardware ]] || printf '\nThis machine has no nested KVM, so the CPU is emulated, at 20 to 60 times the cost.\n'

await_pool
show 'brood pool ls'
