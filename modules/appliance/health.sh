# shellcheck shell=bash
# health.sh SECONDS STATE TEMPLATE [PULLED...]: succeeds if the booted generation runs sandboxes.
#
# TEMPLATE is the one to run a command in, or empty. PULLED are those that come from a registry. The check judges the
# generation alone: a registry that does not answer, or a full disk, would be the same under any other.

seconds=$1
state=$2
template=$3
pulled=("${@:4}")
# Tests put a host in a folder.
root=${BROOD_HEALTH_ROOT:-}
# While this exists, a shutdown gives the generation its tries back.
postponed=$root/run/brood-health-postponed

# A request waits for ever on the socket of a daemon that cannot start.
ask() {
  local left=$((deadline - SECONDS))
  timeout $((left > 60 ? left : 60)) brood "$@" </dev/null
}

is_disk_full() {
  local reserve_mib
  # With no room at all, the daemon may be unable to say.
  reserve_mib=$(ask host --json | jq .capacity.disk_reserve_mib) || reserve_mib=16
  (($(df --block-size=1M --output=avail "$state" | tail -n 1) < reserve_mib))
}

has_arrived() {
  [[ " ${pulled[*]} " != *" $1 "* ]] || ask template ls --json | jq -e --arg name "$1" 'any(.name == $name)' >/dev/null
}

# Prints what is wrong, if anything.
find_faults() {
  local host
  host=$(ask host --json) || {
    echo 'the daemon does not answer'
    return
  }
  # It boots a guest of its own, which needs no template.
  { ask doctor --json || true; } | jq -rs '
    if length == 0 then "brood doctor gave no answer"
    else .[0][] | select(.status == "failed" and .name != "config") | "\(.name): \(.found)" end'

  jq -r --args '.config_errors[] | . as $error
    | select(any($ARGS.positional[]; . as $name | $error | startswith("the template \($name): ")) | not)' \
    "${pulled[@]}" <<<"$host"
  if [[ $template ]] && has_arrived "$template" && ! ask run --entrypoint= "$template" -- /bin/sh -c : >&2; then
    echo "the template $template cannot run /bin/sh"
  fi
}

# Until then, a sandbox could come from the previous generation's template.
is_applied() { ask host --json | jq -e '.applying | not' >/dev/null; }

deadline=$((SECONDS + seconds))
while [[ $root/run/current-system -ef $root/run/booted-system ]]; do
  if is_disk_full; then
    [[ -e $postponed ]] || echo "there is no verdict until $state has room"
    touch "$postponed"
    deadline=$((SECONDS + seconds))
    sleep 5
    continue
  fi
  rm -f "$postponed"
  if is_applied || ((SECONDS >= deadline)); then
    faults=$(find_faults) || faults='the check itself failed'
    [[ $faults ]] || exit 0
    echo "$faults"
    ((SECONDS < deadline)) || is_disk_full || exit 1
    sleep 5
  fi
  sleep 1
done
echo 'the host has been switched since its boot, so there is nothing left to judge'
