# shellcheck shell=bash
# Python, Go and Node.js, and their packages, for what runs on the machine itself.

# need_venv NAME PIP-ARGUMENT...: prints the bin/ of a Python environment that has those packages.
need_venv() {
  local name=$1 entry
  shift
  entry=$(cached "$name" "$(digest "$@" "$(python3 -V)")" "the Python packages of $name" install_venv "$@")
  echo "$entry/bin"
}

install_venv() { python3 -m venv "$1" && "$1/bin/python" -m pip install "${@:2}"; }

# The E2B SDK, an MCP client and pytest.
need_client_venv() { need_venv clients -r "$REPO/tests/clients/requirements.txt"; }

# need_from_conda NAME PACKAGE...: prints the bin/ of an environment that has them, or nothing without micromamba.
need_from_conda() {
  local name=$1 entry
  shift
  command -v micromamba >/dev/null || return 0
  entry=$(cached "$name" "$(digest "$@")" "$*" install_from_conda "$@")
  echo "$entry/env/bin"
}

install_from_conda() { micromamba create --yes --always-copy --prefix "$1/env" --override-channels -c conda-forge "${@:2}"; }

# Prints the folder of Go 1.26 or later, or nothing if there is none to be had.
need_go() {
  if printf '%s\n' go1.26 "$(go env GOVERSION 2>/dev/null)" | sort -CV; then
    echo "$(go env GOROOT)/bin"
  else
    need_from_conda go go-nocgo=1.26
  fi
}

# Prints the folder of Node.js 22.19 or later, or nothing if there is none to be had.
need_node() {
  if printf '%s\n' v22.19 "$(node --version 2>/dev/null)" | sort -CV; then
    dirname "$(command -v node)"
  else
    need_from_conda node nodejs=22
  fi
}

# go_in GO-FOLDER MODULE ARGUMENT...: runs go in that folder of pkgs/brood-go.
go_in() { PATH=$1:$PATH CGO_ENABLED=0 go -C "$REPO/pkgs/brood-go/$2" "${@:3}"; }
