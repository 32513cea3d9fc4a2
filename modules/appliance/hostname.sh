# shellcheck shell=bash
# hostname.sh [NAME]: names the host NAME, or else after its machine id.

# The machine id is to be kept off the network, so the name has only a hash of it.
hash=$(cat <(echo brood-hostname) /etc/machine-id | sha256sum)
echo "${1:-brood-${hash:0:10}}" >/proc/sys/kernel/hostname
