# shellcheck shell=bash
# What all of the harness uses: progress output, privileges and scratch folders.
#
# The harness has two constants, REPO and CACHE, which ./dev sets. Everything else reaches a function as an argument,
# and a function prints its result. Assign such a result to a variable before using it, since `set -e` overlooks a
# failure within another command's arguments.

say() { printf '[%3dm%02ds] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2; }

die() {
  printf 'dev: %s\n' "$*" >&2
  exit 125
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# with_scratch_folder NAME FUNCTION [ARGUMENT...]: calls `FUNCTION FOLDER ARGUMENT...`, and then removes the folder.
# The folder is in the cache, so it has the same path in every root.
with_scratch_folder() (
  local folder
  folder=$(mktemp -d "$CACHE/$1.XXXXXX")
  # shellcheck disable=SC2064 # By the time of the trap, another function's variable may have this name.
  trap "as_root rm -rf ${folder@Q}" EXIT
  "$2" "$folder" "${@:3}"
)

# tracked PATTERN...: prints the files that git has or would add.
tracked() { git -C "$REPO" ls-files --cached --others --exclude-standard -- "$@"; }

install_host_packages() {
  local package missing=()
  for package in mmdebstrap debian-archive-keyring bubblewrap build-essential git iproute2 nftables openssl patchelf \
    rsync python3 python3-venv; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  {
    as_root apt-get update &&
      as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
  } >"$CACHE/apt.log" 2>&1 </dev/null || die "apt-get failed; see $CACHE/apt.log"
}
