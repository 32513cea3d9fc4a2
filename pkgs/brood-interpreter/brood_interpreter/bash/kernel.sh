# shellcheck shell=bash
# What the shell of start.sh reads first. ../languages.py writes the commands that call these functions.

set +o histexpand +o history +o monitor
unset HISTFILE
__brood_is_in_cell=

__brood_start() {
  __brood_is_in_cell=yes
  builtin echo '{"type": "started"}' >&61
}

__brood_finish() {
  local status=$?
  [[ $__brood_is_in_cell ]] || return 0
  __brood_is_in_cell=
  if ((status != 0)); then
    builtin echo "{\"type\": \"error\", \"name\": \"ExitStatus\", \"value\": \"$status\", \"traceback\": \"\"}" >&61
  fi
  builtin echo '{"type": "done"}' >&61
}

# The shell comes back to its prompt however a cell ends.
readonly PROMPT_COMMAND=__brood_finish
