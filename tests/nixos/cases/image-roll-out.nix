# The roll-out updates the flashed image, with the real nixos-rebuild and SSH.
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
        return operator.execute(f"{patience} brood-roll-out --yes --drain-timeout 1s --flake path:{FLAKES[name]} 2>&1 </dev/null", timeout=PATIENCE)

    with powered(boot_drive(flash("nvme"))) as host:
        boot_operator()
        host.wait_for_blessing()
        sandbox = host.new_sandbox()

        with subtest("the roll-out goes back from a generation that fails its check"):
            status, output = roll_out("unhealthy")
            assert status == 1 and f"back on {STOCK}, and healthy" in output, output
            assert host.system() == STOCK and host.has_its_memory(sandbox)

        with subtest("the roll-out drains and reboots for new kernel parameters"):
            status, output = roll_out("rebooting")
            assert status == 0 and "reboot (kernel-params)" in output, output
            assert "brood.test=rebooting" in host.sh("cat /proc/cmdline")
            host.wait_for_blessing()
            assert host.has_passed(SYSTEMS["rebooting"]) and host.has_its_memory(sandbox)

        with subtest("what the operator has rolled back from is no longer the fallback"):
            rebuild("boot --rollback")
            rebuild(f"boot --store-path {SYSTEMS['unhealthy']}")
            assert not host.has_passed(SYSTEMS["rebooting"])
            fallback = host.sh("sed -n 's/^default //p' /boot/loader/loader.conf")
            assert f"/boot/loader/entries/{fallback}" in host.entries(STOCK)
  '';
}
