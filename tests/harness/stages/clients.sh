# shellcheck shell=bash
# The stage `clients`: other people's SDKs and our Go client, run natively beside a lab.

# go_manual LANGUAGE: prints that block of the manual.
go_manual() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/ { /^\`/!p }" "$REPO/docs/go.md"; }

# need_go_programs GO-FOLDER: prints a folder with the Go client's tests, and with the manual's example.
need_go_programs() {
  cached go-programs "$(digest "$REPO/pkgs/brood-go" "$REPO/docs/go.md" "$("$1/go" version)")" "the Go client's tests" \
    build_go_programs "$1"
}

# build_go_programs OUT GO-FOLDER: the example's module is set up as the manual says.
build_go_programs() {
  go_in "$2" . test -c -o "$1/tests"
  PATH=$2:$PATH
  cd "$1" || return
  go mod init example
  go_manual go >main.go
  go_manual sh | sed "s|/path/to/brood|$REPO|" | sh -e
  CGO_ENABLED=0 go build -o example
}

# need_node_packages NODE-FOLDER
need_node_packages() {
  cached node-packages "$(digest "$REPO/tests/clients/package-lock.json")" "E2B's JavaScript SDK" \
    install_node_packages "$1" "$REPO/tests/clients"
}

# need_e2b_cli NODE-FOLDER
need_e2b_cli() {
  cached e2b-cli "$(digest "$REPO/tests/clients/tools/package-lock.json")" "E2B's CLI" \
    install_node_packages "$1" "$REPO/tests/clients/tools"
}

# install_node_packages OUT NODE-FOLDER FOLDER-OF-THE-LOCK-FILE
install_node_packages() {
  cp "$3"/package{,-lock}.json "$1"
  PATH=$2:$PATH npm ci --ignore-scripts --prefix "$1"
}

check_clients() {
  local work=$1 kit=$1/kit venv old_venv tools_venv oldest_venv node node_packages e2b_cli go go_programs
  venv=$(need_client_venv)
  old_venv=$(need_venv old-clients -r "$REPO/tests/clients/requirements-old.txt")
  tools_venv=$(need_venv client-tools -r "$REPO/tests/clients/tools/requirements.txt")
  oldest_venv=$(need_venv oldest-client -r "$REPO/tests/clients/tools/requirements-oldest.txt")
  make_kit "$kit"
  add_interpreter "$kit"
  local settings=("BROOD_TEST_CLI=$kit/install/usr/bin/brood" "BROOD_TEST_OLD_PYTHON=$old_venv/python")
  settings+=("BROOD_TEST_TOOLS_PYTHON=$tools_venv/python" "BROOD_TEST_OLDEST_PYTHON=$oldest_venv/python")

  node=$(need_node)
  if [[ $node ]]; then
    node_packages=$(need_node_packages "$node")
    e2b_cli=$(need_e2b_cli "$node")
    settings+=("PATH=$node:$PATH" "BROOD_TEST_NODE_PACKAGES=$node_packages" "BROOD_TEST_E2B_CLI=$e2b_cli")
  else
    skip "$work" "E2B's JavaScript SDK and CLI, which need Node.js 22.19, or micromamba to install that"
  fi
  go=$(need_go)
  if [[ $go ]]; then
    go_programs=$(need_go_programs "$go")
    settings+=("BROOD_TEST_GO=$go_programs")
  else
    skip "$work" 'the Go client, which needs Go 1.26, or micromamba to install that'
  fi

  say 'the E2B SDKs, tools that build on them, an MCP client and the Go client'
  beside_lab "$kit" env "${settings[@]}" timeout 30m \
    "$venv/python" -B -m pytest -p no:cacheprovider -v --tb=short --durations=5 "$REPO/tests/clients"
}
