# Takes the flake's outputs, and gives what render.py needs to write out each host's files without building them.
flake:

let
  inherit (flake.nixosConfigurations.example) lib;
  inherit (flake.nixosConfigurations) appliance;

  inLab =
    module:
    appliance.extendModules {
      modules = [
        module
        {
          # These take over the machine's disks and consoles, so only the booted image runs them.
          systemd.services = lib.genAttrs [ "brood-data" "brood-settings" "brood-smart" "brood-status" ] (_: {
            enable = lib.mkForce false;
          });
          systemd.timers.brood-smart.enable = false;
          services.brood = {
            # Each declared image becomes one of BusyBox in the lab, where the interpreter could not start.
            codeInterpreter.enable = false;
            settings = removeAttrs (lib.importTOML ../harness/lab/guest/config.toml) [ "registries" ];
            registries = import ./lab-registries.nix lib;
          };
        }
      ];
    };

  hosts = flake.nixosConfigurations // {
    # The lab boots this one, and makes its own `base` through the API.
    lab-first = inLab (
      { pkgs, ... }:
      {
        networking.firewall.filterForward = true;
        services.brood = {
          api = {
            enable = true;
            port = 7443;
            tls = {
              certificateFile = "/etc/secrets/tls.crt";
              keyFile = "/etc/secrets/tls.key";
            };
          };
          appliance = {
            healthTemplate = "declared";
            healthSeconds = 10;
          };
          settings.worker_cpus = "0-1";
          templates = {
            base.enable = false;
            declared = {
              packages = [ pkgs.busybox ];
              memoryMiB = 128;
              hot = 1;
              maxHot = 2;
              maxAge = "0s";
              limits = {
                cpus = 1.5;
                processes = 99;
                diskMiBPerSecond = 100;
                diskIops = 5000;
                consoleKiB = 8;
              };
              network = {
                allow = [
                  "203.0.113.0/24"
                  "*.example.com"
                ];
                deny = [ "203.0.113.3" ];
                mbitPerSecond = 100;
                connections = 50;
              };
              socket = {
                listen = "127.0.0.1:9000";
                command = [
                  "tr"
                  "a-z"
                  "A-Z"
                ];
                user = "root";
                timeout = "5m";
              };
              env.PLAIN = "\"ü\" \\ 100%";
              secretEnv.TOKEN = "/etc/secrets/100%token";
            };
          };
          listeners.ci = {
            path = "/run/ci/brood.sock";
            group = "users";
          };
        };
      }
    );
    fleet = appliance.extendModules {
      modules = [
        ../../templates/fleet/common.nix
        { networking.hostName = "brood-1"; }
      ];
    };
    lab-next = inLab {
      services.brood = {
        listeners.ci.path = "/run/ci/moved.sock";
        # The same port without TLS, which the old daemon holds until it has stopped.
        api = {
          enable = true;
          port = 7443;
        };
      };
    };
  };

  describe =
    { config, ... }:
    let
      inherit (config.services) brood;
      ours = name: lib.hasPrefix "brood" name || name == "nftables.service" && brood ? appliance;
    in
    {
      package = "${brood.package}";
      config = config.environment.etc."brood/config.toml".text;
      units = lib.mapAttrs (_: unit: { inherit (unit) text wantedBy requiredBy; }) (
        lib.filterAttrs (name: unit: ours name && unit.enable) config.systemd.units
      );
      tmpfiles = lib.filter (lib.hasInfix "brood") config.systemd.tmpfiles.rules;
      partitions = lib.mapAttrs (
        _: Partition: lib.generators.toINI { } { inherit Partition; }
      ) config.systemd.repart.partitions;
    };

  described = lib.mapAttrs (_: describe) hosts;
in
{
  hosts = described;
  # Those that the files refer to. Some only write out a text, which needs no build.
  derivations = lib.filter (lib.hasSuffix ".drv") (
    lib.attrNames (builtins.getContext (builtins.toJSON described))
  );
}
