# shellcheck shell=bash
# The stage `nix`. It builds nothing, and so finds most mistakes much sooner than `image`.

# Prints the root in which the appliance's scripts and files are run. No other stage needs it.
need_appliance_tools() {
  local entry
  entry=$(cached appliance-tools "$(digest "$(declare -f build_appliance_tools)")" \
    "a root for the appliance's scripts, about 1 minute" build_appliance_tools)
  echo "$entry/root"
}

build_appliance_tools() {
  local packages=(
    e2fsprogs gawk jq mount mtools nftables openssh-client parted python3-pytest systemd systemd-repart udev xfsprogs
    python3-cryptography python3-yaml xz-utils
  )
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap trixie "$1/root" --variant=apt --include="${packages[*]}" \
    --customize-hook='mkdir "$1/src" "$1/nix" "$1/hosts"'
}

# in_appliance_tools [BWRAP-OPTION...] COMMAND...
in_appliance_tools() {
  local root
  root=$(need_appliance_tools)
  in_root "$root" --unshare-net --setenv PYTHONPATH /src/tests/nix "$@"
}

# quietly COMMAND...: shows the command's standard error only if it fails.
quietly() {
  local errors
  { errors=$("$@" 2>&1 >&3); } 3>&1 || {
    echo "$errors" >&2
    return 1
  }
}

# with_flake FILE OPTION...: evaluates a file of tests/nix, which is a function of the flake's outputs.
with_flake() {
  quietly nix eval "${@:2}" --impure "$REPO#." --apply "import /src/tests/nix/$1"
}

evaluate_outputs() {
  local work=$1
  say 'evaluating every output of the flake'
  quietly nix flake check --no-build "$REPO"
  quietly nix eval --raw "$REPO#lib.optionsMarkdown" >"$work/options.md"
  diff -u "$REPO/docs/reference/options.md" "$work/options.md" ||
    die 'docs/reference/options.md is stale; its top says how to make it again'

  say 'what the modules promise, and the mistakes that they refuse'
  with_flake module.nix --raw
  with_flake mistakes.nix --raw
  with_flake fleet.nix --raw
}

# evaluate_in_fleet ARGUMENT...: evaluates something of the fleet in the current folder, with this checkout as its brood.
evaluate_in_fleet() { nix_replacing brood/nixpkgs eval "$@" --override-input brood "git+file://$REPO"; }

evaluate_fleet() (
  local work=$1 images=(--json path:.#packages.x86_64-linux --apply 'builtins.mapAttrs (_: image: image.drvPath)')
  say 'a new fleet, from the template'
  mkdir "$work/fleet"
  cd "$work/fleet" || exit
  quietly nix flake init --template "$REPO#fleet"
  quietly evaluate_in_fleet "${images[@]}" >"$work/images.json"
  [[ $(<"$work/images.json") == '{"brood-1":"'*'.drv","brood-2":"'*'.drv"}' ]] || die 'the fleet lacks its two images'
  quietly evaluate_in_fleet --raw path:.#apps.x86_64-linux.roll-out.program >/dev/null
  quietly evaluate_in_fleet --raw path:.#nixosConfigurations.gateway.config.system.build.toplevel.drvPath >/dev/null

  echo '{ services.brood.templates.oops.hot = 1; }' >hosts/brood-1.nix
  if evaluate_in_fleet "${images[@]}" &>"$work/log" ||
    ! grep -q 'services.brood.templates.oops needs exactly one of' "$work/log"; then
    cat "$work/log" >&2
    die "a mistake in a fleet's host was not named"
  fi
)

# The NixOS test driver checks a script with the same two linters.
lint_test_scripts() {
  local work=$1 linters file name
  say "the NixOS tests' scripts, by ruff and ty"
  mkdir "$work/scripts"
  # One at a time, since Nix frees little of the memory that a system takes.
  for file in "$REPO"/tests/nixos/cases/*.nix; do
    name=$(basename "$file" .nix)
    quietly nix eval --json "$REPO#checks.x86_64-linux.nixos-$name" >"$work/scripts/$name.json" \
      --apply 'test: { machines = builtins.attrNames test.nodes; text = test.config.testScriptString; }'
  done
  linters=$(need_venv script-linters ruff==0.14.10 ty==0.0.54)
  python3 "$REPO/tests/nix/lint-scripts.py" "$work" "$NIXPKGS" "$linters"
}

test_rendered_files() {
  local work=$1 binaries derivations
  binaries=$(need_binaries)
  say 'the rendered files, through brood, systemd-analyze and systemd-repart'
  mapfile -t derivations < <(in_appliance_tools jq -r '.derivations[]' "$work/description.json")
  quietly in_nix nix derivation show --recursive "${derivations[@]/%/^*}" >"$work/derivations.json"
  in_appliance_tools python3 -B tests/nix/render.py "$work" "$binaries" pkgs/brood/units
  in_appliance_tools --ro-bind "$work/root/nix" /nix --ro-bind "$work/root/hosts" /hosts \
    python3 -B -m pytest -p no:cacheprovider -q tests/nix/rendered/test_files.py
}

boot_rendered_files() {
  local work=$1
  make_small_kit "$work/kit"
  say 'the lab, booted with the rendered files'
  # shellcheck disable=SC2016 # The inner shell expands these.
  in_appliance_tools --chdir "$work/root" sh -ec 'cp -a hosts/lab-first etc
    mkdir -p boot etc/secrets usr/bin
    cp /usr/bin/ssh-keygen usr/bin
    ssh-keygen -q -t ed25519 -N "" -f /tmp/key
    cp /tmp/key.pub boot/authorized_keys
    # The lab would wait for ever for a daemon that cannot start.
    mkdir etc/systemd/system/lab.service.d
    printf "[Service]\nRuntimeMaxSec=15min\n" >etc/systemd/system/lab.service.d/deadline.conf
    umask 077
    echo "s3cret \$x" >"etc/secrets/100%token"
    chown -hR "$1" .' - "$EUID"
  # shellcheck disable=SC2016 # The inner shell expands it.
  quietly in_tools --chdir "$work/root/etc/secrets" sh -ec 'openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
      -noenc -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout tls.key -out tls.crt
    chown "$1" tls.*' - "$EUID"
  boot_lab "$work/kit" --overlay "$work/root" -- env PYTHONPATH=/src/tests/scenarios \
    python3 -m pytest -p no:cacheprovider -q /src/tests/nix/rendered/test_booted.py </dev/null
}

test_with_nixpkgs() (
  local work=$1
  # The rendered files keep their modes in the lab, where the daemon is not root.
  umask 022
  evaluate_outputs "$work"
  evaluate_fleet "$work"
  with_flake describe.nix --json >"$work/description.json"
  lint_test_scripts "$work"
  test_rendered_files "$work"
  boot_rendered_files "$work"
)

check_nix() {
  local work=$1 files
  mapfile -t files < <(tracked '*.nix')
  (cd "$REPO" && in_nix nix-instantiate --parse "${files[@]}" >/dev/null)
  say "the modules' shell scripts"
  in_appliance_tools python3 -B -m pytest -p no:cacheprovider -q tests/nix/scripts
  say brood-appliance
  in_appliance_tools env PYTHONPATH=pkgs/brood-appliance python3 -B -m pytest -p no:cacheprovider -q tests/appliance
  if [[ ${NIXPKGS:-} ]]; then
    test_with_nixpkgs "$work"
  else
    skip "$work" 'evaluating the flake and the NixOS tests, and checking and booting what it renders: all need NIXPKGS=DIR. The Nix files were only parsed'
  fi
}
