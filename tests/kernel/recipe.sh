#!/usr/bin/env bash
# recipe.sh SOURCE: checks how guest-kernels/build.sh treats fragments. Runs in the tools root.
set -euo pipefail
source=$1
cd /tmp
echo fragment >profile

configure() {
  printf '%b' "$1" >fragment
  /src/guest-kernels/build.sh "$source" profile out --config-only 2>errors
}

refused() {
  if configure "$1" || ! grep -qF "$2" errors; then
    printf 'expected the failure "%s", and got:\n%s\n' "$2" "$(cat errors)" >&2
    exit 1
  fi
}

refused 'CONFIG_64BIT=y\nCONFIG_NO_SUCH_THING=y\n' 'fragment:2: asked for CONFIG_NO_SUCH_THING=y'
refused '# It needs BLOCK.\nCONFIG_VIRTIO_BLK=y\n' 'fragment:2: asked for CONFIG_VIRTIO_BLK=y, but the final config has n'
refused '# CONFIG_X86 is not set\n' 'asked for CONFIG_X86=n, but the final config has y'
refused 'CONFIG_SMP: yes\n' 'fragment:1: expected CONFIG_NAME=value'

# As Windows saves it, with no final newline.
configure '\xEF\xBB\xBFCONFIG_64BIT=y\r\n\r\nCONFIG_SMP=y'
grep -qx CONFIG_64BIT=y out/config
grep -qx CONFIG_SMP=y out/config
echo '5 passed, 0 failed'
