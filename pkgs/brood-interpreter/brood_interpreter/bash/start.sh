# shellcheck shell=bash
# The kernel for bash is an interactive shell, since only that kind survives an interrupt or a syntax error.
#
# It reads its cells as commands, and its prompts go nowhere. Events and the cells' standard error move to the
# descriptors 61 and 62, out of the way of those that scripts use.
exec bash --rcfile "${0%/*}/kernel.sh" --noediting -i <&3 3<&- 61>&4 4>&- 62>&2 2>/dev/null
