#!/usr/bin/env bash
# pack-release.sh APPLIANCE INSTALLER OUT: packs those two outputs of the flake as a release's files, with their checksums.
set -euo pipefail
out=$3
mkdir "$out"

# Programs that write images to sticks read this format, on any system.
xz --threads=0 -3 --stdout "$1/brood.img" >"$out/brood.img.xz"
xz --threads=0 -0 --stdout "$2/brood-installer.img" >"$out/brood-installer.img.xz"
tar --create --dereference --mode=u+w --file "$out/brood-netboot.tar" --directory "$2" netboot

cd "$out"
# GitHub takes no file of 2 GiB. `cat NAME.part-* >NAME` joins the parts, and the checksum is that of the whole.
checksums=$(sha256sum -- *)
for file in *; do
  if (($(stat --format=%s "$file") >= 2 << 30)); then
    split --bytes=2000M --numeric-suffixes "$file" "$file.part-"
    rm "$file"
  fi
done
echo "$checksums" >SHA256SUMS
