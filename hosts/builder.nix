# An appliance shaped for one job: large sandboxes that build one team's code.
{ pkgs, ... }:

{
  imports = [ ../modules/appliance ];

  networking.hostName = "builder";

  services = {
    brood = {
      # All its sandboxes belong to one tenant, who has nothing to learn from a sibling thread.
      appliance.smt = true;
      # For containers.
      kernel = (import ../pkgs pkgs).guest-kernel-full;
      settings.max_sandboxes = 32;
      metrics.openFirewall = true;

      templates.build = {
        packages = [
          pkgs.coreutils
          pkgs.gcc
          pkgs.git
          pkgs.gnumake
        ];
        vcpus = 4;
        memoryMiB = 4096;
        diskMiB = 16384;
        hot = 1;
        parked = 3;
        # Its pool stands empty overnight.
        idleTimeout = "2h";
      };
    };

    prometheus.exporters.node.openFirewall = true;
  };

  system.stateVersion = "26.05";
}
