# shellcheck shell=bash disable=SC2154
# The stages of `./dev test`.

skipped=()

skip() {
  skipped+=("$1")
  say "SKIPPED: $1"
}

# tracked PATTERN...: files that git has or would add.
tracked() { git -C "$repo" ls-files --cached --others --exclude-standard -- "$@"; }

python_linters=(ruff==0.14.10 mypy==1.19.1)
nix_linters=(statix deadnix)

install_python_linters() { python3 -m venv "$1" && "$1/bin/python" -m pip install "${python_linters[@]}"; }
install_nix_linters() { micromamba create --yes --always-copy --prefix "$1/env" --override-channels -c conda-forge "${nix_linters[@]}"; }

check_lint() {
  need_tools
  say 'rustfmt and clippy'
  cargo_in_workspace fmt --all --check
  cargo_in_workspace clippy --quiet --locked --all-targets -- -D warnings

  say 'ruff and mypy'
  local python
  python=$(cached python-linters "$(digest "${python_linters[@]}" "$(python3 -V)")" 'ruff and mypy' install_python_linters)/bin
  "$python/ruff" check --quiet --no-cache "$repo"
  "$python/ruff" format --quiet --no-cache --diff "$repo"
  "$python/python" -m mypy --strict --cache-dir "$cache/mypy" "$repo"/tests/{lab,bench,fixtures}/*.py

  say shellcheck
  local scripts
  mapfile -t scripts < <(tracked dev .ci/run '*.sh' tests/lab/guest/{init,run-command})
  in_tools shellcheck --external-sources "${scripts[@]}"

  if command -v micromamba >/dev/null; then
    say 'statix and deadnix'
    local linters
    linters=$(cached nix-linters "$(digest "${nix_linters[@]}")" 'statix and deadnix' install_nix_linters)/env/bin
    "$linters/statix" check "$repo"
    "$linters/deadnix" --fail "$repo"
  else
    skip 'statix and deadnix, which are installed with micromamba'
  fi
}

check_unit() {
  install_host_packages
  say 'unit and property tests'
  cargo_in_workspace test --quiet --locked
}

check_kernel() {
  need_kernel
  say 'the kernel recipe refuses options that it cannot honour'
  in_tools tests/kernel/recipe.sh
  # Keyed like the first build, so it runs again whenever the recipe or the compiler changes.
  local again
  again=$(cached kernel-again "$(kernel_key minimal)" 'the guest kernel again, in another folder' \
    build_kernel minimal /tmp/some/other/place)
  cmp "$kernel/vmlinux" "$again/vmlinux" || die 'two builds of the guest kernel differ'
  say 'two builds of the guest kernel are identical'
}

check_scenarios() {
  need_next_build
  say 'scenarios, in the lab'
  lab -- timeout 40m python3 -m pytest -p no:cacheprovider -v --durations=5 /src/tests/scenarios </dev/null
}

run_checks() {
  local stage
  (($#)) || set -- lint unit kernel nix scenarios
  for stage; do declare -F "check_$stage" >/dev/null || die "test has no stage $stage"; done
  for stage; do "check_$stage"; done
  say "passed: $*"
  for stage in "${skipped[@]}"; do say "SKIPPED: $stage"; done
}
