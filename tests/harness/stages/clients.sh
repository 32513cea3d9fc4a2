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
  cached node-packages "$(digest "$REPO/tests/clients/package-lock.json")" "E2B's JavaScript SDK" install_node_packages "$1"
}

# install_node_packages OUT NODE-FOLDER
install_node_packages() {
  cp "$REPO"/tests/clients/package{,-lock}.json "$1"
  PATH=$2:$PATH npm ci --ignore-scripts --prefix "$1"
}

check_clients() {
  local work=$1 kit=$1/kit venv old_venv node node_packages go go_programs
  venv=$(need_client_venv)
  old_venv=$(need_venv old-clients -r "$REPO/tests/clients/requirements-old.txt")
  make_kit "$kit"
  local settings=("BROOD_TEST_CLI=$kit/install/usr/bin/brood" "BROOD_TEST_OLD_PYTHON=$old_venv/python")

  node=$(need_node)
  if [[ $node ]]; then
    node_packages=$(need_node_packages "$node")
    settings+=("PATH=$node:$PATH" "BROOD_TEST_NODE_PACKAGES=$node_packages")
  else
    skip "$work" "E2B's JavaScript SDK, which needs Node.js 22.19, or micromamba to install that"
  fi
  go=$(need_go)
  if [[ $go ]]; then
    go_programs=$(need_go_programs "$go")
    settings+=("BROOD_TEST_GO=$go_programs")
  else
    skip "$work" 'the Go client, which needs Go 1.26, or micromamba to install that'
  fi

  say 'the E2B SDKs, an MCP client and the Go client'
  beside_lab "$kit" env "${settings[@]}" timeout 30m \
    "$venv/python" -B -m pytest -p no:cacheprovider -v --tb=short --durations=5 "$REPO/tests/clients"
}
