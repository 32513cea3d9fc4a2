# shellcheck shell=bash
# can-fall-back.sh EFIVARS BOOT TRIES: succeeds if rebooting leads towards a generation that has passed its check.

stay() {
  echo "not rebooting: $1"
  exit 1
}

variable=$1/LoaderBootCountPath-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f
[[ -e $variable ]] || stay 'this boot is not a trial'
# Four bytes of attributes, then a path in UTF-16 such as \loader\entries\nixos-HASH+LEFT-DONE.conf.
path=$(tail -c +5 "$variable" | tr -d '\0')
booted=$2/loader/entries/${path##*\\}

# Blessing renames the file.
[[ -e $booted ]] || stay 'this generation has been blessed or replaced since the boot'
if [[ $booted =~ \+0+-([0-9]+)\.conf$ ]] && ((10#${BASH_REMATCH[1]} > $3)); then
  stay 'this generation was booted although it had no tries left'
fi

# boot-menu.sh names the fallback here. With none, this is a pattern.
fallback=$(sed -n 's/^default //p' "$2/loader/loader.conf")
[[ -f $2/loader/entries/$fallback ]] || stay 'no other generation has passed its check'
