# shellcheck shell=bash
# The stages `lint`, `unit`, `alerts` and `docs`, which need no lab.

lint_rust() {
  say 'rustfmt and clippy'
  require_cargo
  cargo fmt --manifest-path "$REPO/pkgs/brood/Cargo.toml" --all --check
  cargo fmt --manifest-path "$REPO/pkgs/brood/fuzz/Cargo.toml" --check
  cargo_in_workspace clippy --quiet --locked --all-targets -- -D warnings
  cargo_in_workspace fetch --quiet --locked --manifest-path fuzz/Cargo.toml ||
    die "if a crate's dependencies have changed, run cargo fetch in pkgs/brood/fuzz to update its lock file"
  cargo_in_workspace clippy --manifest-path fuzz/Cargo.toml --quiet --locked --no-default-features -- -D warnings
}

lint_python() {
  say 'ruff and mypy'
  local linters
  linters=$(need_venv python-linters ruff==0.14.10 mypy==1.19.1 pyelftools==0.33 cryptography==48.0.0 types-PyYAML==6.0.12.20250915)
  "$linters/ruff" check --quiet --no-cache "$REPO"
  "$linters/ruff" format --quiet --no-cache --diff "$REPO"
  local mypy=("$linters/python" -m mypy --strict --cache-dir "$CACHE/mypy")
  "${mypy[@]}" "$REPO"/tests/{harness/{lab,appliance},bench,fixtures,alerts,docs}/*.py "$REPO/tests/stand_in" \
    "$REPO/pkgs/brood/crates/bench/src/workloads.py" "$REPO/pkgs/brood-roll-out/brood_roll_out"
  "${mypy[@]}" --python-version 3.13 "$REPO/pkgs/brood-appliance/brood_appliance"
  # The interpreter's libraries are not installed here. Their types are few, and IPython's functions have none.
  "${mypy[@]}" --ignore-missing-imports --allow-subclassing-any "$REPO/pkgs/brood-interpreter/brood_interpreter"
  # The soak borrows two of the scenarios' modules, which have no types.
  MYPYPATH=$REPO/tests/scenarios "${mypy[@]}" --follow-imports silent \
    --untyped-calls-exclude host --untyped-calls-exclude release "$REPO"/tests/soak/*.py
}

lint_go() {
  local work=$1 go unformatted
  go=$(need_go)
  if [[ -z $go ]]; then
    skip "$work" 'the checks of the Go client, which need Go 1.26, or micromamba to install that'
    return
  fi
  say 'gofmt, go vet and the generated Go client'
  unformatted=$(PATH=$go:$PATH gofmt -l "$REPO/pkgs/brood-go")
  [[ -z $unformatted ]] || die "run gofmt -w on $unformatted"
  go_in "$go" . vet ./...
  go_in "$go" generator vet ./...
  go_in "$go" generator run . "$REPO/pkgs/brood/openapi.json" /dev/stdout | diff -u "$REPO/pkgs/brood-go/api.gen.go" - ||
    die 'the Go client is out of date; run go generate in pkgs/brood-go'
}

lint_shell() {
  say shellcheck
  local scripts
  mapfile -t scripts < <(tracked dev .ci/run '*.sh' tests/harness/lab/guest/{init,make-templates,run-command,state-in-ram})
  in_tools shellcheck --external-sources "${scripts[@]}"
}

lint_nix() {
  local work=$1 linters
  linters=$(need_from_conda nix-linters statix deadnix)
  if [[ -z $linters ]]; then
    skip "$work" 'statix and deadnix, which are installed with micromamba'
    return
  fi
  say 'statix and deadnix'
  "$linters/statix" check "$REPO"
  "$linters/deadnix" --fail "$REPO"
}

check_lint() {
  lint_rust
  lint_python
  lint_go "$1"
  lint_shell
  lint_nix "$1"
}

check_unit() {
  say 'unit and property tests'
  cargo_in_workspace test --quiet --locked
  test_filter "$1"
}

check_alerts() {
  say 'the alert rules'
  local promtool
  # It is unpacked beside the tools root, since a change to that is slow.
  promtool=$(need_debian_package promtool trixie trixie '^promtool$')/usr/bin/promtool
  in_tools "$promtool" check rules --lint-fatal pkgs/brood/prometheus/alerts.yml
  in_tools "$promtool" test rules tests/alerts/rules.yml
  python3 "$REPO/tests/alerts/names.py"
}

check_docs() {
  local binaries
  say "the manual's links, tables and generated pages"
  python3 "$REPO/tests/docs/check.py"
  binaries=$(need_binaries)
  python3 "$REPO/tests/docs/generate.py" --check "$binaries/brood"
}
