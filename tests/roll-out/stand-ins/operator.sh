#!/usr/bin/env bash
# The programs on the operator's machine. Each is a link to this file, and $FLEET is the test's folder.
set -euo pipefail

# Sets the host's folder from USER@ADDRESS.
find_host() {
  local address=${1#*@}
  host=$FLEET/addresses/${address//[][]/}
  [[ -d $host ]] || {
    echo "ssh: Could not resolve hostname $address" >&2
    exit 255
  }
}

on_host() { BROOD_ROLL_OUT_ROOT=$host PATH=$FLEET/host-bin:$PATH "$@"; }

# A host's clock moves only here: a minute passes with each attempt that does not get through.
connect() {
  if [[ -e $host/rebooting ]]; then
    on_host machine boot
  elif [[ -e $host/run/current-system/faults/unreachable || -e $host/unplugged ]]; then
    on_host machine pass 60
  else
    [[ ! -e $host/var/lib/brood-roll-out/abandoned ]] || on_host machine pass 10
    [[ -e $host/rebooting ]] || return 0
  fi
  echo 'ssh: Connection timed out' >&2
  exit 255
}

case ${0##*/} in
nix)
  shift 2
  case $1 in
  eval)
    name=${!#}
    name=${name#*#nixosConfigurations}
    cat "$FLEET/flake/answer${name//\"/}"
    ;;
  build)
    [[ -d ${4%.drv^out} ]] || exit 1
    ln -s "${4%.drv^out}" "$3"
    ;;
  esac
  ;;
ssh)
  echo "${*:1:$#-1}" >>"$FLEET/connections"
  find_host "${*: -2:1}"
  connect
  on_host bash -c "${!#}"
  ;;
nix-copy-closure)
  find_host "$2"
  connect
  on_host machine log copy
  [[ ! -e $host/on-copy ]] || on_host bash "$host/on-copy"
  ;;
nixos-rebuild)
  # As nixos-rebuild-ng does: it sets the profile, activates, and undoes nothing if that fails.
  [[ "$2 $3 $5" == '--no-reexec --store-path --target-host' ]]
  [[ $6 == root@* || $7 == --sudo ]]
  echo "nixos-rebuild $NIX_SSHOPTS $6" >>"$FLEET/connections"
  find_host "$6"
  connect
  on_host nix-env --profile "$host/nix/var/nix/profiles/system" --set "$4"
  on_host "$4/bin/switch-to-configuration" "$1"
  ;;
esac
