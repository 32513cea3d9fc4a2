#!/usr/bin/env bash
# The programs on a host, whose root is a folder. Each is a link to this file. A system misbehaves in the ways
# that its faults/ folder names.
set -euo pipefail
cd "$BROOD_ROLL_OUT_ROOT"
profile=nix/var/nix/profiles/system

log() { echo "$(<name) $*" >>"$FLEET/events"; }
has() { [[ -e run/current-system/faults/$1 ]]; }
fail() {
  echo "$1" >&2
  exit "${2:-1}"
}

# Runs each timer's command, with the PATH that it was given.
fire() {
  local timer words
  for timer in run/timers/*; do
    [[ -e $timer ]] || continue
    read -ra words <<<"$(<"$timer")"
    env "${words[@]}" >>journal 2>&1
  done
}

boot() {
  local system units=etc/systemd/system.control
  system=$(readlink boot-entry)
  # As boot counting does.
  [[ ! -e $system/faults/panic ]] || system=$(readlink run/booted-system)
  rm -rf run rebooting
  mkdir -p run/timers
  ln -s "$system" run/booted-system
  ln -s "$system" run/current-system
  echo 0.00 0.00 >proc/uptime
  echo "$SRANDOM" >proc/sys/kernel/random/boot_id
  touch run/warming
  if [[ -e $units/timers.target.wants/brood-revert-boot.timer ]]; then
    sed -n 's/^Environment=//p; s/^ExecStart=//p' $units/brood-revert-boot.service | tr '\n' ' ' >run/timers/boot
  fi
  log booted "${system##*-}"
}

report() {
  local state=ready applying=false errors=
  if [[ -e run/draining ]]; then
    state=draining
  elif [[ -e run/warming ]] || has cold; then
    state=warming
  elif [[ -e run/applying ]]; then
    applying=true
  elif has template; then
    errors='"python: no such image"'
  fi
  rm -f run/warming run/applying
  echo "{\"state\":\"$state\",\"why_not_ready\":\"pools are filling\",\"applying\":$applying,\"config_errors\":[$errors]}"
}

case "${0##*/} $*" in
'machine log '*) log "${@:2}" ;;
'machine boot') boot ;;
'machine pass '*)
  read -r uptime _ <proc/uptime
  echo "$((${uptime%.*} + $2)).00 0.00" >proc/uptime
  fire
  ;;
'switch-to-configuration '*)
  system=${0%/bin/*}
  log "$1" "${system##*-}"
  ln -sfn "$system" boot-entry
  if [[ $1 == switch ]]; then
    ln -sfn "$system" run/current-system
    touch run/applying
  fi
  [[ ! -e $system/faults/unplug ]] || touch unplugged
  [[ ! -e $system/faults/activation ]] || fail 'warning: the following units failed: brood.service' 4
  ;;
'nix-env '*' --set '*)
  last=$(printf '%s\n' "$profile"-*-link | cut -d- -f2 | sort -n | tail -1)
  ln -s "$4" "$profile-$((last + 1))-link"
  ln -sfn "system-$((last + 1))-link" $profile
  ;;
'nix-env '*' --switch-generation '*) ln -sfn "system-$4-link" $profile ;;
'nix-env '*' --delete-generations '*) rm "$profile-$4-link" ;;
'systemd-run '*)
  [[ ! -e no-timers ]] || fail 'Failed to start transient timer unit'
  while [[ $1 != --setenv=* ]]; do shift; done
  echo "${1#--setenv=} ${*:2}" >run/timers/transient
  ;;
'systemctl stop brood-revert-*.timer') rm -f run/timers/* ;;
'systemctl is-active --quiet nixos-rebuild-switch-to-configuration.service') [[ -e run/activating ]] ;;
'systemctl stop nixos-rebuild-switch-to-configuration.service') rm run/activating ;;
'systemctl --no-block reboot') touch rebooting ;;
'systemctl show --property=ActiveState --value haproxy.service')
  log haproxy
  if has haproxy; then echo failed; else echo active; fi
  ;;
'brood host --json')
  ! has daemon || fail 'brood: the daemon does not answer' 125
  report
  ;;
'brood doctor') ! has doctor || fail 'kvm: cannot open /dev/kvm' ;;
'brood template ls --json')
  if has no-templates; then echo '[]'; else echo "[{\"name\": \"base\"}, {\"name\": \"it's \$HOME\"}]"; fi
  ;;
'brood run --entrypoint= '*' -- /bin/sh -c :')
  [[ ! -e run/draining && ! -e run/warming && ! -e run/applying ]] || fail 'brood: not ready' 125
  ! has sandbox || fail 'brood: the guest did not boot' 125
  log sandbox "$3"
  ;;
'brood drain --cancel')
  log undrain
  rm -f run/draining
  ;;
'brood drain --timeout '*)
  log drain
  touch run/draining
  ! has busy || fail 'brood: one sandbox could not be paused'
  ;;
'sudo --non-interactive '*) exec "${@:2}" ;;
# The real one would flush the disk of the machine that runs the tests.
'sync '*) ;;
*) fail "no stand-in for: ${0##*/} $*" 99 ;;
esac
