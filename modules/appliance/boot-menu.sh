# shellcheck shell=bash
# Keeps the boot menu's record of which systems have passed their check, and of the one to fall back to.
#
#   boot-menu.sh BOOT PROFILES passed SYSTEM                   that system was booted, and has passed
#   boot-menu.sh BOOT PROFILES postponed SYSTEM TRIES          it was booted, and could not be judged
#   boot-menu.sh BOOT PROFILES installed SYSTEM RUNNING TRIES  NixOS has just written the menu, with SYSTEM first
#
# An entry on trial has its tries in its name: nixos-HASH+LEFT-DONE.conf. One that has passed has none. NixOS names
# an entry by its text, which changes when a host gets its machine id, so we go by the system that it boots.
#
# The fallback is a profile of its own. That keeps it in the store and in the menu, however old it gets.

shopt -s nullglob
boot=$1
profiles=$2
fallback=$profiles/system-profiles/fallback

entries_of() {
  local entry
  for entry in "$boot"/loader/entries/nixos-*.conf; do
    if grep -qF "options init=$1/init" "$entry"; then echo "$entry"; fi
  done
}

has_passed() { entries_of "$1" | grep '/nixos-[^+/]*\.conf$' >/dev/null; }
has_failed() { entries_of "$1" | grep -E '\+0+(-[0-9]+)?\.conf$' >/dev/null; }

# set_tries SYSTEM [TRIES]: with no tries, it has passed.
set_tries() {
  local entry name
  entries_of "$1" | while read -r entry; do
    name=$(basename "$entry" .conf)
    name=$boot/loader/entries/${name%+*}${2:++$2}.conf
    [[ $entry == "$name" ]] || mv "$entry" "$name"
  done
}

# number_of PROFILE: of its current generation.
number_of() { readlink "$1" | grep -oE '[0-9]+-link$' | tr -cd 0-9; }

# Prints "NUMBER SYSTEM" for each of the system's generations and their specialisations, the newest first.
generations() {
  local link system
  for link in "$profiles"/system-*-link; do
    for system in "$link" "$link"/specialisation/*; do
      echo "$(basename "$link" | tr -cd 0-9) $(realpath "$system")"
    done
  done | sort -srn
}

# generation_of SYSTEM: the number of its newest, if it has one.
generation_of() { generations | awk -v wanted="$1" '$2 == wanted && !found++ { print $1 }'; }

fallback_system() { [[ ! -e $fallback ]] || readlink "$fallback-$(number_of "$fallback")-link"; }

# pin NUMBER SYSTEM
pin() {
  mkdir -p "$(dirname "$fallback")"
  ln -sfn "$2" "$fallback-$1-link"
  ln -sfn "fallback-$1-link" "$fallback"
}

# Makes the menu and the store agree with the fallback profile.
settle() {
  local system entry link default='nixos-*'
  system=$(fallback_system)
  if [[ $system ]] && has_passed "$system"; then
    default=$(basename "$(entries_of "$system" | sed -n 1p)")
  fi
  # The loader takes this one when the preferred entry has no tries left.
  sed "s/^default .*/default $default/" "$boot/loader/loader.conf" >"$boot/loader/loader.conf.new"
  sync "$boot/loader/loader.conf.new"
  mv "$boot/loader/loader.conf.new" "$boot/loader/loader.conf"

  for entry in "$boot"/loader/entries/nixos-*.conf; do
    if grep -q '^title .* \[fallback\]' "$entry" && ! grep -qF "options init=$system/init" "$entry"; then
      rm "$entry"
    fi
  done
  sync --file-system "$boot"
  # Last, so that no entry ever names a system that could be collected.
  for link in "$fallback"-*-link; do
    [[ ${link##*/} == "$(readlink "$fallback")" ]] || rm "$link"
  done
  sync --file-system "$profiles"
}

passed() {
  local number chosen
  number=$(generation_of "$1")
  chosen=$(realpath "$profiles/system")
  if [[ -z $number ]] || ((number > $(number_of "$profiles/system"))) || { [[ $1 != "$chosen" ]] && has_passed "$chosen"; }; then
    echo 'the operator has gone back from this generation meanwhile, so it stays on trial'
    return
  fi
  set_tries "$1"
  pin "$number" "$1"
  settle
}

postponed() {
  has_passed "$1" || set_tries "$1" "$2"
  sync --file-system "$boot"
}

installed() {
  local chosen=$1 tries=$3 current running newest_trusted pinned number system
  current=$(number_of "$profiles/system")
  # A rollback shows in the profile. One that this script did not see still shows in the system that runs.
  running=$(generation_of "$2")
  running=${running:-$current}
  newest_trusted=$((running < current ? running : current))
  pinned=$(fallback_system)
  [[ -z $pinned ]] || set_tries "$pinned"

  # The operator has gone back from these, so they are no longer to be trusted.
  generations | while read -r number system; do
    if ((number > newest_trusted)) && [[ $system != "$chosen" ]] && has_passed "$system"; then
      set_tries "$system" "$tries"
    fi
  done
  if [[ $pinned && $pinned != "$chosen" ]] && { has_passed "$chosen" || (($(number_of "$fallback") > newest_trusted)); }; then
    set_tries "$pinned" "$tries"
  fi
  # To choose one that has failed is to ask for another trial.
  if has_failed "$chosen"; then set_tries "$chosen" "$tries"; fi

  if has_passed "$chosen"; then
    # It may have a new entry beside the one that passed.
    set_tries "$chosen"
    pin "$current" "$chosen"
  elif [[ -z $pinned ]] || ! has_passed "$pinned"; then
    rm -f "$fallback"
    while read -r number system; do
      if has_passed "$system"; then
        set_tries "$system"
        pin "$number" "$system"
        break
      fi
    done < <(generations)
  fi
  settle
}

"${@:3}"
