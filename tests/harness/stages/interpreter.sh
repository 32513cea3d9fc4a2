# shellcheck shell=bash
# The stage `interpreter`: the code interpreter's server, run natively. The stage `clients` has it in a sandbox.

need_interpreter_venv() { need_venv interpreter -r "$REPO/tests/interpreter/libraries.txt" pytest==9.2.0; }

check_interpreter() {
  local work=$1 venv node
  venv=$(need_interpreter_venv)
  node=$(need_node)
  [[ $node ]] || skip "$work" "the code interpreter's JavaScript, which needs Node.js 22.19, or micromamba to install that"
  say "the code interpreter's server"
  PATH=${node:+$node:}$PATH "$venv/python" -B -m pytest -p no:cacheprovider -q --tb=short \
    --basetemp "$work/tests" "$REPO/tests/interpreter"
}
