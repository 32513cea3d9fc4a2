# shellcheck shell=bash
# What the roll-out runs on a host, as root. It arrives on standard input, so no generation has to carry it.
#
# Its arguments are a command, such as one of these functions:
#
#   describe, progress, facts   print NAME=VALUE lines, and change nothing
#   arm RUN ...                 starts the guard
#   as RUN COMMAND...           runs a command under that run's guard, and renews the guard's lease
#   tick                        is run by the guard's timers, and goes back once the lease has ended
#
# Everything is in a function, because `arm` saves the functions for the timers to run.

die() {
  echo "$1" >&2
  exit 1
}

# Seconds since the boot, which no change of the date disturbs.
now() {
  local uptime
  read -r uptime _ <"$root/proc/uptime"
  echo "${uptime%.*}"
}

# The parts of a system that a switch does not put into effect. Each line's name starts with $2.
describe() {
  local part unit file files
  for part in kernel initrd kernel-modules; do
    echo "${2:-}$part=$(readlink -e "$1/$part")"
  done
  for part in kernel-params init-interface-version switch-inhibitors; do
    [[ ! -e $1/$part ]] || echo "${2:-}$part=$(tr -d '\n' <"$1/$part")"
  done
  for unit in brood.socket brood-net.socket brood-zygote.socket brood-workers.service; do
    files=()
    for file in "$1/etc/systemd/system/$unit"{,.d/*.conf}; do
      [[ ! -e $file ]] || files+=("$file")
    done
    ((${#files[@]})) || continue
    # Without store paths, or each new build of brood would ask for a reboot.
    echo "${2:-}$unit=$(sed -E '/^\s*([#;]|$)/d; s|/nix/store/[a-z0-9]{32}-[^/ ":]*||g' "${files[@]}" | sha256sum)"
  done
}

# The guard's state comes first: whoever sees it gone then also sees what it left.
progress() {
  local name
  for name in run failure; do
    [[ ! -e $state/$name ]] || echo "$name=$(<"$state/$name")"
  done
  echo "current=$(readlink -e "$root/run/current-system")"
  echo "profile=$(readlink -e "$profile")"
  echo "boot=$(<"$root/proc/sys/kernel/random/boot_id")"
}

facts() {
  progress
  echo "booted=$(readlink -e "$root/run/booted-system")"
  describe "$root/run/booted-system" booted.
  describe "$root/run/current-system" current.
  # An update may be the cure for a daemon that does not answer.
  if command -v brood >/dev/null; then
    echo "brood=$(timeout 30 brood host --json 2>/dev/null | tr -d '\n')"
  fi
}

lock() {
  mkdir -p "$state"
  exec 9>"$state/lock"
  flock "$@" 9
}

renew() { echo $(($(now) + $(<"$state/lease"))) >"$this_boot/deadline"; }

# arm RUN LEASE ACTIVATION BOOT HOW NEW PREVIOUS BOOTABLE
# The second to fourth are seconds. Going back leads to PREVIOUS, by HOW, or to BOOTABLE after a reboot.
arm() {
  lock --wait 30 || die 'another roll-out is at work on this host; wait for it to end'
  [[ ! -e $state/run ]] || die 'another roll-out guards this host; wait for it to end'
  [[ -e $7/bin/switch-to-configuration ]] || die "$7 is no longer in the store, so there is no way back to it"
  trap '[[ -e $state/run ]] || disarm' EXIT
  rm -rf "$this_boot" "$state/failure" "$state/abandoned"
  mkdir -p "$this_boot" "$systems" "$units/timers.target.wants"
  echo "$2" >"$state/lease"
  echo $(($(now) + $3)) >"$this_boot/activation-deadline"
  echo "$4" >"$state/boot-deadline"
  echo "$5" >"$this_boot/how"
  ln -sfn "$6" "$systems/new"
  ln -sfn "$7" "$systems/previous"
  ln -sfn "$8" "$systems/bootable"
  renew
  {
    declare -f
    echo 'main "$@"'
  } >"$state/guard"

  # The guard's programs are all the previous system's.
  local command=("$7/sw/bin/bash" "$state/guard" tick)
  # A transient timer outlives whatever a switch does to /etc, but not a reboot. These files cover that.
  printf '%s\n' '[Service]' Type=oneshot TimeoutStartSec=1h "Environment=PATH=$7/sw/bin" \
    "ExecStart=${command[*]}" >"$units/brood-revert-boot.service"
  printf '%s\n' '[Timer]' OnActiveSec=10 OnUnitInactiveSec=10 AccuracySec=1 >"$units/brood-revert-boot.timer"
  ln -sfn ../brood-revert-boot.timer "$units/timers.target.wants/brood-revert-boot.timer"
  systemd-run --quiet --collect "--unit=brood-revert-$1" --on-active=10 --on-unit-inactive=10 \
    --timer-property=AccuracySec=1 --service-type=oneshot --property=TimeoutStartSec=1h \
    "--setenv=PATH=$7/sw/bin" "${command[@]}"
  echo "$1" >"$state/run"
  sync -f "$state" "$units" "$systems"
}

disarm() {
  systemctl stop 'brood-revert-*.timer' || echo 'could not stop the timers, which now do nothing' >&2
  rm -rf "$state/run" "$state/abandoned" "$this_boot" "$systems" \
    "$units"/{brood-revert-boot.{service,timer},timers.target.wants/brood-revert-boot.timer}
  # A crash must not bring the guard back.
  sync -f "$state"
}

# The lock keeps the guard from acting in the middle of the command.
as() {
  lock --wait 30 || die 'it is going back to its previous system'
  [[ -e $state/run && $(<"$state/run") == "$1" ]] || die 'it went back by itself, having lost contact'
  mkdir -p "$this_boot"
  trap '[[ ! -e $state/run ]] || renew' EXIT
  "${@:2}"
}

# drain SECONDS
drain() {
  touch "$this_boot/drained"
  # Pausing starts only at the deadline.
  timeout $(($1 + 600)) brood drain --timeout "$1s"
}

restart() {
  # The shutdown is not a loss of contact.
  trap - EXIT
  echo $(($(now) + $(<"$state/boot-deadline"))) >"$this_boot/deadline"
  systemctl --no-block reboot
}

abandon() { touch "$state/abandoned"; }

is_due() {
  local deadline=$state/boot-deadline activation=nixos-rebuild-switch-to-configuration.service
  [[ ! -e $this_boot/deadline ]] || deadline=$this_boot/deadline
  if [[ -e $this_boot/activation-deadline ]]; then
    if systemctl is-active --quiet "$activation"; then
      if (($(now) < $(<"$this_boot/activation-deadline"))); then
        renew
        return 1
      fi
      systemctl stop "$activation"
      return 0
    fi
    # If nixos-rebuild is slow to begin, it must still find the guard in place.
    if [[ ! -e $state/abandoned && ! $profile -ef $systems/new ]]; then
      (($(now) >= $(<"$this_boot/activation-deadline")))
      return
    fi
  fi
  [[ -e $state/abandoned ]] || (($(now) >= $(<"$deadline")))
}

# Prefers the generation that the system already has, since its boot entry has passed its trial.
set_profile() {
  local link number found=0 left
  left=$(readlink "$profile")
  left=${left//[^0-9]/}
  for link in "$profile"-*-link; do
    number=${link%-link}
    number=${number##*-}
    if [[ $link -ef $1 ]] && ((number > found)); then found=$number; fi
  done
  if ((found)); then
    nix-env --profile "$profile" --switch-generation "$found" || return
  else
    nix-env --profile "$profile" --set "$1" || return
  fi
  # Otherwise a later fallback or `--rollback` would lead to the generation that is being left.
  if ((found && left > found)) && [[ $profile-$left-link -ef $systems/new ]]; then
    nix-env --profile "$profile" --delete-generations "$left" || echo "could not delete generation $left" >&2
  fi
}

go_back() {
  local system how=boot reboot=false
  system=$(readlink "$systems/bootable")
  if [[ -e $this_boot/how ]]; then
    system=$(readlink "$systems/previous")
    how=$(<"$this_boot/how")
  fi

  if [[ ! $profile -ef $systems/new && ! $profile -ef $system ]]; then
    echo "the profile names neither the new system nor $system, so it is left alone" | tee "$state/failure"
  elif ! { set_profile "$system" && NIXOS_NO_CHECK=1 timeout 30m "$system/bin/switch-to-configuration" "$how"; }; then
    echo "activating $system failed" | tee "$state/failure"
  elif [[ $how == boot && ! $root/run/current-system -ef $system ]]; then
    reboot=true
  fi
  if ! $reboot && [[ -e $this_boot/drained ]] && ! timeout 10m brood drain --cancel; then
    echo "it is still draining, since 'brood drain --cancel' failed" | tee "$state/failure"
  fi
  # First, so that no fault can lead to a loop of reboots.
  disarm
  if $reboot; then systemctl --no-block reboot; fi
}

tick() {
  lock --nonblock || return 0
  if [[ ! -e $state/run ]]; then
    disarm
  elif is_due; then
    go_back
  fi
}

main() {
  set -euo pipefail
  # Tests put a host in a folder.
  root=${BROOD_ROLL_OUT_ROOT:-}
  state=$root/var/lib/brood-roll-out
  this_boot=$root/run/brood-roll-out
  systems=$root/nix/var/nix/gcroots/brood-roll-out
  profile=$root/nix/var/nix/profiles/system
  # systemd reads this folder, and NixOS leaves it writable.
  units=$root/etc/systemd/system.control
  "$@" </dev/null
}

main "$@"
