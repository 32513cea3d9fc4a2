# shellcheck shell=bash disable=SC2154
# The `nix` stage of `./dev test`. It builds nothing, and so finds most mistakes much sooner than `image`.

# What the appliance's scripts and files are run with. It is a root of its own, since no other stage needs it.
appliance_packages=(
  e2fsprogs gawk jq mount mtools nftables openssh-client parted python3-pytest systemd systemd-repart udev xfsprogs
)
# What the NixOS test driver checks a script with.
script_linters=(ruff==0.14.10 ty==0.0.54)
pytest=(python3 -B -m pytest -p no:cacheprovider -q)

build_appliance_tools() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap "$1/root" --variant=apt --include="${appliance_packages[*]}" \
    --customize-hook='mkdir "$1/src" "$1/nix" "$1/hosts"'
}

need_appliance_tools() {
  need_tools
  appliance_tools=$(cached appliance-tools "$(digest "${appliance_packages[@]}" "$(declare -f build_appliance_tools)")" \
    "a root for the appliance's scripts, about 1 minute" build_appliance_tools)/root
}

in_appliance_tools() { tools=$appliance_tools in_tools --unshare-net --setenv PYTHONPATH /src/tests/nix "$@"; }

install_script_linters() { python3 -m venv "$1" && "$1/bin/python" -m pip install "${script_linters[@]}"; }

# quietly COMMAND...: shows its standard error only if it fails.
quietly() {
  "$@" 2>"$work/log" || {
    cat "$work/log" >&2
    return 1
  }
}

# with_flake FILE OPTION...: evaluates a file of tests/nix, which is a function of the flake's outputs.
with_flake() {
  quietly nix eval "${@:2}" --impure "$repo#." --apply "import /src/tests/nix/$1"
}

evaluate_outputs() {
  say 'evaluating every output of the flake'
  quietly nix flake check --no-build "$repo"
  quietly nix eval --raw "$repo#lib.optionsMarkdown" >"$work/options.md"
  diff -u "$repo/docs/reference/options.md" "$work/options.md" || die 'docs/reference/options.md is stale; its top says how to make it again'

  say 'what the modules promise, and the mistakes that they refuse'
  with_flake module.nix --raw
  with_flake mistakes.nix --raw
  with_flake fleet.nix --raw
}

evaluate_fleet() (
  say 'a new fleet, from the template'
  mkdir "$work/fleet"
  cd "$work/fleet" || exit
  quietly nix flake init --template "$repo#fleet"
  local images=(eval --json path:.#packages.x86_64-linux --override-input brood "git+file://$repo"
    --apply 'builtins.mapAttrs (_: image: image.drvPath)')
  nixpkgs_input=brood/nixpkgs quietly nix "${images[@]}" >"$work/images.json"
  [[ $(<"$work/images.json") == '{"brood-1":"'*'.drv","brood-2":"'*'.drv"}' ]] || die 'the fleet lacks its two images'
  nixpkgs_input=brood/nixpkgs quietly nix eval --raw path:.#apps.x86_64-linux.roll-out.program \
    --override-input brood "git+file://$repo" >/dev/null
  nixpkgs_input=brood/nixpkgs quietly nix eval --raw path:.#nixosConfigurations.gateway.config.system.build.toplevel.drvPath \
    --override-input brood "git+file://$repo" >/dev/null

  echo '{ services.brood.templates.oops.hot = 1; }' >hosts/brood-1.nix
  if nixpkgs_input=brood/nixpkgs nix "${images[@]}" &>"$work/log" ||
    ! grep -q 'services.brood.templates.oops needs exactly one of' "$work/log"; then
    cat "$work/log" >&2
    die "a mistake in a fleet's host was not named"
  fi
)

described() { in_appliance_tools jq -r "$1" "$work/description.json"; }

lint_test_scripts() {
  say "the NixOS tests' scripts, by ruff and ty"
  local linters
  linters=$(cached script-linters "$(digest "${script_linters[@]}" "$(python3 -V)")" 'ruff and ty' install_script_linters)
  python3 "$repo/tests/nix/lint-scripts.py" "$work" "$NIXPKGS" "$linters/bin"
}

check_rendered_files() {
  need_binaries
  say 'the rendered files, through brood, systemd-analyze and systemd-repart'
  local derivations
  mapfile -t derivations < <(described '.derivations[]')
  quietly in_nix nix derivation show --recursive "${derivations[@]/%/^*}" >"$work/derivations.json"
  in_appliance_tools python3 -B tests/nix/render.py "$work" "$binaries" pkgs/brood/units
  in_appliance_tools --ro-bind "$work/root/nix" /nix --ro-bind "$work/root/hosts" /hosts \
    "${pytest[@]}" tests/nix/rendered/test_files.py
}

boot_rendered_files() {
  say 'the lab, booted with the rendered files'
  # shellcheck disable=SC2016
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
  # shellcheck disable=SC2016
  quietly in_tools --chdir "$work/root/etc/secrets" sh -ec 'openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
      -noenc -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout tls.key -out tls.crt
    chown "$1" tls.*' - "$EUID"
  lab_overlay=$work/root lab -- env PYTHONPATH=/src/tests/scenarios \
    "${pytest[@]}" /src/tests/nix/rendered/test_booted.py </dev/null
}

check_with_nixpkgs() (
  # The rendered files keep their modes in the lab, where the daemon is not root.
  umask 022
  work=$(mktemp -d "$cache/nix-work.XXXXXX")
  trap 'as_root rm -rf "$work"' EXIT
  evaluate_outputs
  evaluate_fleet
  with_flake describe.nix --json >"$work/description.json"
  lint_test_scripts
  check_rendered_files
  boot_rendered_files
)

check_nix() {
  local files
  mapfile -t files < <(tracked '*.nix')
  (cd "$repo" && in_nix nix-instantiate --parse "${files[@]}" >/dev/null)
  need_appliance_tools
  say "the modules' shell scripts"
  in_appliance_tools "${pytest[@]}" tests/nix/scripts
  if [[ -z ${NIXPKGS:-} ]]; then
    skip 'evaluating the flake and the NixOS tests, and checking and booting what it renders: all need NIXPKGS=DIR. The Nix files were only parsed'
    return
  fi
  check_with_nixpkgs
}
