# shellcheck shell=bash disable=SC2154
# The stage `clients`: other people's SDKs and our Go client, run natively beside a lab.

# need_venv REQUIREMENTS: prints the Python of an environment that has them.
need_venv() {
  local name=${1##*/}
  echo "$(cached "clients-${name%.txt}" "$(digest "$1" "$(python3 -V)")" "the Python packages of $name" install_venv "$1")/bin/python"
}
install_venv() { python3 -m venv "$1" && "$1/bin/python" -m pip install -r "$2"; }

install_from_conda() { micromamba create --yes --always-copy --prefix "$1/env" --override-channels -c conda-forge "$2"; }

# need_program NAME PACKAGE CHECK...: puts one that passes the check on PATH, if micromamba has to install it or not.
need_program() {
  "${@:3}" &>/dev/null && return
  command -v micromamba >/dev/null || return 1
  PATH=$(cached "$1" "$(digest "$2")" "$2" install_from_conda "$2")/env/bin:$PATH
}

go_is_recent() { printf '%s\n' go1.26 "$(go env GOVERSION)" | sort -CV; }
need_go() { need_program go go-nocgo=1.26 go_is_recent; }
go_in() { CGO_ENABLED=0 go -C "$repo/pkgs/brood-go/$1" "${@:2}"; }

# go_manual LANGUAGE: that block of the manual.
go_manual() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/ { /^\`/!p }" "$repo/docs/go.md"; }

# build_go_programs FOLDER: the tests, and the manual's example in a module that is set up as the manual says.
build_go_programs() (
  go_in . test -c -o "$1/tests"
  cd "$1" || exit
  go mod init example
  go_manual go >main.go
  go_manual sh | sed "s|/path/to/brood|$repo|" | sh -e
  CGO_ENABLED=0 go build -o example
)

install_node_packages() { cp "$repo"/tests/clients/package{,-lock}.json "$1" && npm ci --ignore-scripts --prefix "$1"; }

# clients [PYTEST-ARGUMENT...]
clients() {
  install_host_packages
  need_lab
  local python settings=("BROOD_TEST_CLI=$binaries/brood")
  python=$(need_venv "$repo/tests/clients/requirements.txt")
  settings+=("BROOD_TEST_OLD_PYTHON=$(need_venv "$repo/tests/clients/requirements-old.txt")")
  if need_program node nodejs=22 node -e 'const [a, b] = process.versions.node.split("."); process.exit(+(a * 100 + +b < 2219))'; then
    settings+=("BROOD_TEST_NODE_PACKAGES=$(cached node-packages "$(digest "$repo/tests/clients/package-lock.json")" \
      "E2B's JavaScript SDK" install_node_packages)")
  else
    skip "E2B's JavaScript SDK, which needs Node.js 22.19, or micromamba to install that"
  fi
  if need_go; then
    settings+=("BROOD_TEST_GO=$(cached go-programs "$(digest "$repo/pkgs/brood-go" "$repo/docs/go.md" "$(go version)")" \
      "the Go client's tests" build_go_programs)")
  else
    skip 'the Go client, which needs Go 1.26, or micromamba to install that'
  fi
  (($#)) || set -- "$repo/tests/clients"
  beside_lab env "${settings[@]}" timeout 30m "$python" -B -m pytest -p no:cacheprovider -v --tb=short --durations=5 "$@"
}

check_clients() {
  say 'the E2B SDKs, an MCP client and the Go client'
  clients
}
