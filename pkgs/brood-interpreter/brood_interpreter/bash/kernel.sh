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
  if ((status != 0)); then
    builtin echo "{\"type\": \"error\", \"name\": \"ExitStatus\", \"value\": \"$status\", \"traceback\": \"\"}" >&61
  fi
  builtin echo '{"type": "done"}' >&61
  # This comes last, so that an interrupt in here has it all said again. The server drops what it gets twice.
  __brood_is_in_cell=
}

# The shell comes back to its prompt however a cell ends.
readonly PROMPT_COMMAND=__brood_finish
