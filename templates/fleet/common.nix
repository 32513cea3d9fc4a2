# What every host has.
{ config, pkgs, ... }:

let
  fleet = import ./fleet.nix;
  inherit (config.services) brood prometheus;
in
{
  users.users.root.openssh.authorizedKeys.keyFiles = [ ./authorized_keys ];

  services.brood = {
    fleet = fleet.identity // {
      enable = true;
      inherit (fleet) hosts;
      openFirewall = true;
      monitoring.enable = true;
    };
    previewUrl = fleet.url;

    keys.ci = {
      # No key has this hash. `brood key generate` prints a new key, and the hash to put here.
      sha256 = "0000000000000000000000000000000000000000000000000000000000000000";
      quotas.sandboxes = 50;
    };

    templates.python = {
      packages = [
        pkgs.coreutils
        (pkgs.python3.withPackages (python: [ python.numpy ]))
      ];
      memoryMiB = 512;
      hot = 2;
    };
  };

  # Metrics have no authentication, so only the machine with Prometheus gets them. For IPv6, write ip6.
  networking.firewall.extraInputRules = ''
    ip saddr ${fleet.gateway.address} tcp dport { ${toString brood.metrics.port}, ${toString prometheus.exporters.node.port} } accept
  '';

  system.stateVersion = "26.05";
}
