# The flashed image is switched, rolled back, collected and rebooted with sandboxes on it, by nixos-rebuild and by the
# roll-out.
{
  flake,
  hostPkgs,
  hosts,
  lib,
  ...
}:

let
  # Evaluating NixOS in a VM is slow. So these flakes hold only what the roll-out reads of a configuration, and for its
  # derivation they name a system that is built already.
  flakes = lib.mapAttrs (
    _: host:
    let
      system = host.system.build.toplevel;
    in
    hostPkgs.writeTextDir "flake.nix" ''
      {
        outputs = { self }: {
          system = builtins.appendContext "${system}" { "${system}".path = true; };
          nixosConfigurations.appliance.config = {
            system.build.toplevel.drvPath = "path:''${self}#system";
            services.brood = {
              enable = true;
              appliance.healthTemplate = "${host.services.brood.appliance.healthTemplate}";
              templates = { };
            };
          };
        };
      }
    ''
  ) hosts;
in
{
  imports = [ ../flashed.nix ];

  generations = {
    next = ../next.nix;
    unhealthy = ../unhealthy.nix;
    rebooting.boot.kernelParams = [ "brood.test=rebooting" ];
  };

  nodes.operator = {
    environment.systemPackages = [ flake.packages.x86_64-linux.brood-roll-out ];
    virtualisation.additionalPaths = lib.attrValues flakes;
  };

  steps = ''
    FLAKES = ${builtins.toJSON flakes}

    def roll_out(name):
        # An emulated host is slower to answer than the roll-out's own settings for SSH allow.
        patience = "NIX_SSHOPTS='-oConnectTimeout=60 -oServerAliveInterval=60'"
        return operator.execute(f"{patience} brood-roll-out --yes --flake path:{FLAKES[name]} 2>&1 </dev/null", timeout=PATIENCE)

    def has_its_memory(sandbox):
        return host.sh(f"brood exec {sandbox} -- cat /dev/shm/file") == "kept"

    def new_sandbox():
        sandbox = host.sh("brood create base")
        host.sh(f"brood exec {sandbox} -- sh -c 'echo kept >/dev/shm/file'")
        return sandbox

    twin = flash("twin")
    twin_written = twin.stat().st_mtime_ns

    with powered(drive(twin, "virtio-blk-pci") + boot_drive(flash("nvme"))) as host:
        boot_operator()
        host.wait_for_blessing()

        with subtest("a switch disturbs no command, and the first generation stays proven"):
            with host.undisturbed("base"):
                rebuild(f"switch --store-path {SYSTEMS['next']}")
            assert host.system() == SYSTEMS["next"]
            assert host.has_passed(STOCK) and not host.has_passed(SYSTEMS["next"])

        host.full_pool("base", hot=4)
        survivor = new_sandbox()
        its_release = host.sh(f"readlink /nix/var/nix/gcroots/brood/{survivor}")

        with subtest("nor does a rollback"):
            with host.undisturbed("base"):
                rebuild("switch --rollback")
            assert host.system() == STOCK

        with subtest("the garbage collector leaves a live sandbox what it runs, and takes it afterwards"):
            host.full_pool("base", hot=4)
            host.sh("nix-env --profile /nix/var/nix/profiles/system --delete-generations old")
            host.sh("systemctl start nix-gc.service")
            host.sh(f"test ! -e {SYSTEMS['next']} && test -e {its_release}/package/bin/brood-zygote")
            assert has_its_memory(survivor)
            host.sh(f"brood rm {survivor}")
            host.wait_until(f"! ls -l /nix/var/nix/gcroots/brood | grep {its_release}")
            host.sh(f"systemctl start nix-gc.service && test ! -e {its_release}")

        sandbox = new_sandbox()

        with subtest("a reboot brings a sandbox back"):
            host.reboot()
            host.wait_until(f"brood inspect {sandbox} --json | grep '\"state\": \"running\"'")
            assert has_its_memory(sandbox)
            host.check_no_unit_failed()

        with subtest("the roll-out goes back from a generation that fails its check"):
            status, output = roll_out("unhealthy")
            assert status == 1 and f"back on {STOCK}, and healthy" in output, output
            assert host.system() == STOCK and has_its_memory(sandbox)

        with subtest("the roll-out drains and reboots for new kernel parameters"):
            status, output = roll_out("rebooting")
            assert status == 0 and "reboot (kernel-params)" in output, output
            assert "brood.test=rebooting" in host.sh("cat /proc/cmdline")
            host.wait_for_blessing()
            assert host.has_passed(SYSTEMS["rebooting"]) and has_its_memory(sandbox)

    assert twin.stat().st_mtime_ns == twin_written, "another flashed disk was written to"
  '';
}
