# How the host is named and reached.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (lib) mkDefault;
  script = import ./script.nix pkgs;
  boot = config.boot.loader.efi.efiSysMountPoint;
in
{
  networking = {
    # One image goes onto many machines, so each names itself unless it is given a name.
    hostName = mkDefault "";
    # DHCP on every wired port, whatever its name.
    useNetworkd = mkDefault true;

    # The NixOS firewall then filters input in a table of its own, and lets in only SSH and ping.
    nftables.enable = mkDefault true;
    # A named table is replaced alone, whereas rulesetFile makes each reload flush every table.
    nftables.tables.brood = {
      family = "inet";
      content = builtins.readFile ../../pkgs/brood/nftables/host.nft;
    };
  };

  # No account has a password, and none can be given one behind the flake's back.
  users.mutableUsers = mkDefault false;
  # Keys may arrive only at boot, where NixOS's check for a lock-out cannot see them.
  users.allowNoPasswordLogin = mkDefault true;

  services = {
    # Host keys are made at the first boot. The module also takes the credential ssh.authorized_keys.root.
    openssh = {
      enable = mkDefault true;
      settings = {
        # Keys only, so that there is nothing to guess.
        PasswordAuthentication = mkDefault false;
        KbdInteractiveAuthentication = mkDefault false;
        # nixos-rebuild logs in as root.
        PermitRootLogin = mkDefault "prohibit-password";
      };
      authorizedKeysFiles = [ "/run/brood-ssh-keys/%u" ];
    };

    # Like the node exporter's below, their port stays closed until openFirewall is set.
    brood.metrics = {
      enable = mkDefault true;
      address = mkDefault "[::]";
    };

    # It has no authentication, so its port stays closed until openFirewall is set.
    prometheus.exporters.node = {
      enable = mkDefault true;
      # Shows a failed unit, the health check among them.
      enabledCollectors = [ "systemd" ];
    };
  };

  systemd = {
    # Servers have ports with no cable, which would hold up the boot and fail each switch.
    network.wait-online.anyInterface = mkDefault true;

    services = {
      brood-hostname = {
        description = "Name this host";
        wantedBy = [ "multi-user.target" ];
        # The DHCP request carries the name.
        wants = [ "network-pre.target" ];
        before = [ "network-pre.target" ];
        serviceConfig = {
          Type = "oneshot";
          RemainAfterExit = true;
          ExecStart = "${script ./hostname.sh [ ]} ${config.networking.hostName}";
        };
      };

      brood-ssh-keys = {
        description = "Take root's SSH keys from the boot partition";
        wantedBy = [ "multi-user.target" ];
        before = [ "sshd.service" ];
        unitConfig.RequiresMountsFor = boot;
        serviceConfig = {
          Type = "oneshot";
          RemainAfterExit = true;
          ExecStart = "${
            script ./ssh-keys.sh [
              config.services.openssh.package
              pkgs.gnused
              pkgs.iconv
            ]
          } ${boot} /run/brood-ssh-keys/root";
          RuntimeDirectory = "brood-ssh-keys";
          # Logins go on working while a switch restarts this.
          RuntimeDirectoryPreserve = true;
          CapabilityBoundingSet = "";
          PrivateNetwork = true;
          ProtectSystem = "strict";
        };
      };
    };
  };
}
