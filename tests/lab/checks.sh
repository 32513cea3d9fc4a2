# shellcheck shell=bash disable=SC2154
# The stages of `./dev test`.

# $skipped is a file, since a stage may run in a subshell.
skip() {
  echo "$1" >>"${skipped:-/dev/null}"
  say "SKIPPED: $1"
}

# A lab keeps only about 1.3 cores busy, but may use 6 GiB.
two_labs_fit() { (($(awk '$1 == "MemAvailable:" { print $2 }' /proc/meminfo) >= 13 << 20)); }

# marked WORD: copies its input, with that word before each line.
marked() { sed -u "s|^|[$1] |"; }

# tracked PATTERN...: files that git has or would add.
tracked() { git -C "$repo" ls-files --cached --others --exclude-standard -- "$@"; }

python_linters=(ruff==0.14.10 mypy==1.19.1 pyelftools==0.33)
nix_linters=(statix deadnix)

install_python_linters() { python3 -m venv "$1" && "$1/bin/python" -m pip install "${python_linters[@]}"; }
install_nix_linters() { micromamba create --yes --always-copy --prefix "$1/env" --override-channels -c conda-forge "${nix_linters[@]}"; }

check_lint() {
  need_tools
  say 'rustfmt and clippy'
  need_cargo
  cargo fmt --manifest-path "$repo/pkgs/brood/Cargo.toml" --all --check
  cargo fmt --manifest-path "$repo/pkgs/brood/fuzz/Cargo.toml" --check
  cargo_in_workspace clippy --quiet --locked --all-targets -- -D warnings
  cargo_in_workspace fetch --quiet --locked --manifest-path fuzz/Cargo.toml ||
    die "if a crate's dependencies have changed, run cargo fetch in pkgs/brood/fuzz to update its lock file"
  cargo_in_workspace clippy --manifest-path fuzz/Cargo.toml --quiet --locked --no-default-features -- -D warnings

  say 'ruff and mypy'
  local python
  python=$(cached python-linters "$(digest "${python_linters[@]}" "$(python3 -V)")" 'ruff and mypy' install_python_linters)/bin
  "$python/ruff" check --quiet --no-cache "$repo"
  "$python/ruff" format --quiet --no-cache --diff "$repo"
  "$python/python" -m mypy --strict --cache-dir "$cache/mypy" "$repo"/tests/{lab,bench,fixtures,alerts}/*.py \
    "$repo/tests/stand_in" "$repo/pkgs/brood/crates/bench/src/workloads.py" "$repo/pkgs/brood-roll-out/brood_roll_out"
  # The soak borrows two of the scenarios' modules, which have no types.
  MYPYPATH=$repo/tests/scenarios "$python/python" -m mypy --strict --cache-dir "$cache/mypy" --follow-imports silent \
    --untyped-calls-exclude host --untyped-calls-exclude release "$repo"/tests/soak/*.py

  if need_go; then
    say 'gofmt, go vet and the generated Go client'
    local unformatted
    unformatted=$(gofmt -l "$repo/pkgs/brood-go")
    [[ -z $unformatted ]] || die "run gofmt -w on $unformatted"
    go_in . vet ./...
    go_in generator vet ./...
    go_in generator run . "$repo/pkgs/brood/openapi.json" /dev/stdout | diff -u "$repo/pkgs/brood-go/api.gen.go" - ||
      die 'the Go client is out of date; run go generate in pkgs/brood-go'
  else
    skip 'the checks of the Go client, which need Go 1.26, or micromamba to install that'
  fi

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
  say 'unit and property tests'
  cargo_in_workspace test --quiet --locked
}

check_alerts() {
  need_tools
  say 'the alert rules'
  local promtool
  # Unpacked beside the tools root, since a change to that is slow.
  promtool=$(cached promtool trixie promtool fetch_debian trixie '^promtool$')/root/usr/bin/promtool
  in_tools "$promtool" check rules --lint-fatal pkgs/brood/prometheus/alerts.yml
  in_tools "$promtool" test rules tests/alerts/rules.yml
  python3 "$repo/tests/alerts/names.py"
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

# scenarios [PYTEST-ARGUMENT...]: runs in a lab those that no other lab has claimed in the folder $claims.
scenarios() {
  lab --share "$claims" -- env PYTHONPATH=/src/tests/lab timeout 80m python3 -m pytest -p no:cacheprovider \
    -p claims --claims /share "$@" -v --durations=10 /src/tests/scenarios
}

# lane NUMBER STAGE...: those stages and then scenarios, with the number before each line of output.
lane() {
  {
    # A stage that fails ends the other lane too, after its current test.
    trap 'touch "$claims/stop"' EXIT
    in_turn "${@:2}"
    trap - EXIT
    say scenarios
    if (($1 == 1)); then scenarios; else scenarios --from-end; fi
  } 2>&1 </dev/null | marked "lab $1"
}

# in_lanes [FIRST-STAGES SECOND-STAGES]: keeps two labs busy, if they fit, until all scenarios have run.
in_lanes() (
  local first second
  read -ra first <<<"${1:-}"
  read -ra second <<<"${2:-}"
  # Beforehand, so that the two do not both call apt.
  need_next_build
  if has_release_source; then
    need_release
  else
    skip "the scenarios that run the release, since this clone's history lacks the released commit $release_commit"
  fi
  need_lab
  claims=$(mktemp -d "$cache/claims.XXXXXX")
  # One lab's failure may be far above the other's last lines.
  trap '(($? == 0)) || say "a test failed; each lab has its own summary above"; as_root rm -rf "$claims"' EXIT
  if two_labs_fit; then
    # As a pipeline, both stay in the foreground, where Ctrl-C reaches them.
    { lane 1 "${first[@]}" >&3 | lane 2 "${second[@]}"; } 3>&1
  else
    say 'one lab at a time, for lack of memory'
    lane 1 "${first[@]}" "${second[@]}"
  fi
)

check_scenarios() { in_lanes; }

install_schemathesis() { python3 -m venv "$1" && "$1/bin/python" -m pip install -r "$repo/tests/api/requirements.txt"; }

check_api() {
  install_host_packages
  local python
  python=$(cached schemathesis "$(digest "$repo/tests/api/requirements.txt" "$(python3 -V)")" schemathesis install_schemathesis)
  need_lab
  say 'the API against its OpenAPI file, by schemathesis'
  beside_lab timeout 15m "$python/bin/python" -B -m pytest -p no:cacheprovider -q --tb=short --durations=5 "$repo/tests/api"
}

check_power() (
  say 'a power loss, on a lab with two NUMA nodes'
  need_lab
  work=$(mktemp -d "$cache/power.XXXXXX")
  trap 'as_root rm -rf "$work"' EXIT
  # shellcheck disable=SC2034 # lab reads lab_disk.
  local lab_disk=$work/data.img python=(env PYTHONPATH=/src/tests/scenarios timeout 10m python3)
  # It cannot succeed, since the lab stops under it.
  lab --numa --share "$work" -- "${python[@]}" /src/tests/power/before.py </dev/null 2>"$work/log" ||
    [[ -e $work/before.json ]] || die "the lab stopped before its power was cut: $(<"$work/log")"
  # Each boot measures the TSC anew. This one finds it 500 ppm faster, which is twice what KVM overlooks.
  lab_tsc_khz=$(($(<"$work/tsc_khz") * 10005 / 10000)) \
    lab --numa --share "$work" -- "${python[@]}" -m pytest -p no:cacheprovider -v /src/tests/power </dev/null
)

in_turn() {
  local stage
  for stage; do "check_$stage"; done
}

run_checks() {
  local stage reason all=false
  if [[ ${1:-} == --all ]]; then
    (($# == 1)) || die 'give test either --all or stages'
    all=true
    shift
  fi
  for stage; do declare -F "check_$stage" >/dev/null || die "test has no stage $stage"; done
  skipped=$(mktemp)
  trap 'rm -f "$skipped"' EXIT
  if (($#)); then
    in_turn "$@"
  else
    in_turn lint unit alerts kernel nix fleet
    in_lanes 'api power' clients
    if $all; then
      check_host-kernels
    else
      skip 'the stage host-kernels, which resumes sandboxes on another host kernel: it needs --all'
    fi
    if $all && [[ ${NIXPKGS:-} ]]; then
      check_image
    else
      skip 'the stage image, which builds and boots the appliance and runs the NixOS tests: it needs --all and NIXPKGS=DIR'
    fi
  fi
  say "passed: ${*:-every stage that ran}"
  while read -r reason; do say "SKIPPED: $reason"; done <"$skipped"
}
