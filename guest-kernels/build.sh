#!/usr/bin/env bash
# The one guest kernel recipe, run by both Nix and ./dev.
#
#   build.sh SOURCE PROFILE OUT [--config-only]
#
# SOURCE is an unpacked Linux 6.12 tree, which is left untouched. PROFILE is a file that lists
# fragments, relative to itself. OUT receives `vmlinux` and `config`.
set -euo pipefail

if (($# < 3)); then
  echo "usage: $0 SOURCE PROFILE OUT [--config-only]" >&2
  exit 2
fi
source=$(realpath "$1")
profile=$(realpath "$2")
mkdir -p "$3"
out=$(realpath "$3")
objects=$(mktemp -d)
trap 'rm -rf "$objects"' EXIT

# The kernel otherwise records who built it, where and when.
export KBUILD_BUILD_TIMESTAMP='Thu Jan  1 00:00:00 UTC 1970'
export KBUILD_BUILD_USER=brood KBUILD_BUILD_HOST=brood KBUILD_BUILD_VERSION=1
kmake() { make -s -C "$source" O="$objects" ARCH=x86_64 "$@"; }

# Prints a file as an editor may have saved it, less its BOM, CRs and outer spaces.
plain() { sed -e '1s/^\xEF\xBB\xBF//' -e 's/^[[:space:]]*//' -e 's/[[:space:]]*$//' -e '$a'\\ "$1"; }

declare -A wanted origin
fragments=$(plain "$profile" | sed -e '/^#/d' -e '/^$/d')
while read -r fragment; do
  lines=$(plain "$(dirname "$profile")/$fragment")
  number=0
  while read -r line; do
    number=$((number + 1))
    if [[ $line =~ ^(CONFIG_[A-Za-z0-9_]+)=(.+)$ ]]; then
      wanted[${BASH_REMATCH[1]}]=${BASH_REMATCH[2]}
    elif [[ $line =~ ^#\ (CONFIG_[A-Za-z0-9_]+)\ is\ not\ set$ ]]; then
      wanted[${BASH_REMATCH[1]}]=n
    elif [[ -z $line || $line == '#'* ]]; then
      continue
    else
      echo "$fragment:$number: expected CONFIG_NAME=value or a comment, found: $line" >&2
      exit 1
    fi
    origin[${BASH_REMATCH[1]}]=$fragment:$number
  done <<<"$lines"
done <<<"$fragments"
mapfile -t options < <(printf '%s\n' "${!wanted[@]}" | LC_ALL=C sort)

# tinyconfig is allnoconfig with these presets. Adding ours to them, rather than to its result,
# keeps whatever they newly make visible switched off.
{
  cat "$source"/kernel/configs/tiny{-base,}.config "$source/arch/x86/configs/tiny.config"
  for option in "${options[@]}"; do echo "$option=${wanted[$option]}"; done
} >"$objects/presets"
kmake KCONFIG_ALLCONFIG="$objects/presets" allnoconfig 2> >(grep -v 'warning: override:' >&2)

# Kconfig silently drops an option that is misspelt or whose dependencies are off.
unmet=0
for option in "${options[@]}"; do
  actual=$(sed -n "s/^$option=//p" "$objects/.config")
  if [[ ${actual:-n} != "${wanted[$option]}" ]]; then
    echo "${origin[$option]}: asked for $option=${wanted[$option]}, but the final config has ${actual:-n}" >&2
    unmet=1
  fi
done
((unmet == 0)) || exit 1
cp "$objects/.config" "$out/config"
[[ ${4:-} != --config-only ]] || exit 0

kmake -j"${NIX_BUILD_CORES:-$(nproc)}" KCPPFLAGS="-ffile-prefix-map=$source/= -ffile-prefix-map=$objects/=" vmlinux
objcopy --strip-all --remove-section=.comment "$objects/vmlinux" "$out/vmlinux"
chmod 644 "$out/vmlinux"
