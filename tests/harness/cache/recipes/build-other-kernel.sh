#!/usr/bin/env bash
# Turns the kernel package in OUT/root into a vmlinuz and an initramfs that boot the lab's root disk.
# That disk has another kernel's modules, so the initramfs installs those that a host uses. Runs in the tools root.
set -euo pipefail
out=$1
used=(
  arch/x86/kvm 'arch/x86/crypto/crc32*' crypto lib virt net/{9p,netfilter,ipv4/netfilter,ipv6/netfilter}
  fs/{9p,ext4,jbd2,netfs,xfs} 'fs/mbcache.*' drivers/{virtio,crypto/ccp} 'drivers/*/virtio_*'
  'drivers/char/hw_random/virtio-rng.*' drivers/net/{'tun.*','veth.*'}
)

modules=$(echo "$out"/root/usr/lib/modules/*)
mv "$modules/kernel" "$out/all"
mkdir "$modules/kernel"
# shellcheck disable=SC2068 # They are patterns.
(cd "$out/all" && cp -a --parents ${used[@]} "$modules/kernel")
rm -r "$out/all"

cd "$out"
ln -s usr/lib root/lib
depmod -b root "$(basename "$modules")"
mkdir -p more/install/usr/lib root/etc/systemd/system
cp -a root/usr/lib/modules more/install/usr/lib
/src/tests/harness/cache/recipes/build-root.sh "$out"
(cd more && find . | cpio --quiet -o -H newc) >>initramfs
rm -r more root root.img
