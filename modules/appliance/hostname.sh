# shellcheck shell=bash
# hostname.sh [NAME]: names the host NAME, or else as its settings say, or else after its machine id.

from_settings=/run/brood-appliance/hostname
name=${1:-}
[[ $name || ! -e $from_settings ]] || name=$(<"$from_settings")

# The machine id is to be kept off the network, so the name has only a hash of it.
hash=$(cat <(echo brood-hostname) /etc/machine-id | sha256sum)
echo "${name:-brood-${hash:0:10}}" >/proc/sys/kernel/hostname
