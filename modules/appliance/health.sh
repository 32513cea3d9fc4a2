# shellcheck shell=bash
# health.sh SECONDS STATE TEMPLATE [PULLED...]: succeeds if the booted generation runs sandboxes.
#
# TEMPLATE is the one to run a command in, or empty. PULLED are those that come from a registry. The check judges the
# generation alone: a registry that does not answer, or a host with no room, is not its fault.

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

is_as_booted() { [[ $root/run/current-system -ef $root/run/booted-system ]]; }

has_template() { ask template ls --json | jq -e --arg name "$1" 'any(.name == $name)' >/dev/null; }

try_template() { ask run --entrypoint= "$template" -- /bin/sh -c :; }

# is_crowded HOST: whether sandboxes take the room that the check needs. Only the refusals' text says so.
is_crowded() {
  local refusals
  jq -e '.capacity.sandboxes > 0' <<<"$1" >/dev/null || return 1
  refusals=$(jq -r '.why_not_ready, .config_errors[]' <<<"$1")
  if has_template "$template"; then refusals+=$(try_template 2>&1) || true; fi
  [[ $refusals == *'this host is out of memory'* || $refusals == *'this host has its limit of'* ]]
}

# Prints what must happen before the generation can be judged, if anything.
find_obstacle() {
  local host reserve_mib
  host=$(ask host --json) || host={}
  # With no room at all, the daemon may be unable to say.
  reserve_mib=$(jq '.capacity.disk_reserve_mib // 16' <<<"$host")
  if (($(df --block-size=1M --output=avail "$state" | tail -n 1) < reserve_mib)); then
    echo "$state has room"
  elif jq -e '.state == "draining"' <<<"$host" >/dev/null; then
    echo 'the drain is cancelled'
  elif is_crowded "$host"; then
    echo 'the sandboxes leave room for another'
  fi
}

has_arrived() { [[ " ${pulled[*]} " != *" $1 "* ]] || has_template "$1"; }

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
  if [[ $template ]] && has_arrived "$template" && ! try_template >&2; then
    echo "the template $template cannot run /bin/sh"
  fi
}

# Until then, a sandbox could come from the previous generation's template.
is_applied() { ask host --json | jq -e '.applying | not' >/dev/null; }

deadline=$((SECONDS + seconds))
has_failed=false
while is_as_booted; do
  obstacle=$(find_obstacle)
  if [[ $obstacle ]]; then
    [[ -e $postponed ]] || echo "there is no verdict until $obstacle"
    touch "$postponed"
    has_failed=false
    sleep 5
    continue
  fi
  if [[ -e $postponed ]]; then
    rm "$postponed"
    deadline=$((SECONDS + seconds))
    # By now the daemon may wait minutes before it tries a refused template again.
    systemctl reload brood.service || echo 'the daemon did not reload'
  fi
  # Only here, because a switch or an obstacle may have come during the last look and caused its faults.
  if $has_failed && is_as_booted; then exit 1; fi

  if is_applied || ((SECONDS >= deadline)); then
    faults=$(find_faults) || faults='the check itself failed'
    [[ $faults ]] || exit 0
    echo "$faults"
    if ((SECONDS < deadline)); then sleep 5; else has_failed=true; fi
  else
    sleep 1
  fi
done
echo 'the host has been switched since its boot, so there is nothing left to judge'
