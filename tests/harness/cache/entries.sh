# shellcheck shell=bash
# The cache of things that are slow to build. Each need_* function in this folder prints the path of one, and
# builds it first if it is missing.

# digest WORD|FILE|FOLDER...: a short hash of the words and of the contents of the rest.
digest() {
  local input
  for input; do
    if [[ $input == /* && -e $input ]]; then
      find "$input" -type f -not -name '*.pyc' -print0 | LC_ALL=C sort -z | xargs -0 cat
    else
      printf '%s\n' "$input"
    fi
  done | sha256sum | cut -c1-16
}

# cached NAME KEY WHAT BUILDER [ARG...]: prints the folder of that entry. When it is missing,
# `BUILDER FOLDER ARG...` fills it first. An entry appears by a rename, so it is whole or absent.
cached() {
  local name=$1 entry=$CACHE/$1-$2 what=$3 builder=$4 log=$CACHE/$1.log
  shift 4
  [[ -d $entry ]] || (
    flock 9
    [[ -d $entry ]] && exit
    say "building $what (log: $log)"
    as_root rm -rf --one-file-system "$entry.partial"
    mkdir "$entry.partial"
    # In the background, because a subshell left of `||` would lose `set -e`.
    "$builder" "$entry.partial" "$@" >"$log" 2>&1 </dev/null 9>&- &
    wait $! || {
      tail -n 30 "$log" >&2
      die "could not build ${what%%,*}"
    }
    mv "$entry.partial" "$entry"
  ) 9>"$CACHE/$name.lock"
  echo "$entry"
}
