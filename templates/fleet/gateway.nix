# An ordinary NixOS server, with the gateway, Prometheus and Grafana.
let
  fleet = import ./fleet.nix;
in
{
  services = {
    brood-gateway = fleet.identity // {
      enable = true;
      inherit (fleet) hosts;
      previewUrl = fleet.url;
      rollOutAddress = fleet.gateway.address;
      openFirewall = true;
      tls = {
        certificateFile = "/var/lib/secrets/public.crt";
        keyFile = "/var/lib/secrets/public.key";
      };
      metrics.enable = true;
    };

    brood-monitoring = {
      enable = true;
      inherit (fleet) hosts;
      gateways.gateway.address = "127.0.0.1";
    };
    prometheus.listenAddress = "127.0.0.1";

    # On the loopback: ssh -L 3000:127.0.0.1:3000 root@GATEWAY
    grafana = {
      enable = true;
      settings.security.secret_key = "$__file{/run/credentials/grafana.service/key}";
    };

    openssh.enable = true;
  };

  # Any long random text, with which Grafana encrypts what it stores. Put it there before the first switch.
  systemd.services.grafana.serviceConfig.LoadCredential = "key:/var/lib/secrets/grafana.key";

  networking.hostName = "gateway";
  users.users.root.openssh.authorizedKeys.keyFiles = [ ./authorized_keys ];

  # Replace these three with the machine's own hardware-configuration.nix and boot loader.
  nixpkgs.hostPlatform = "x86_64-linux";
  boot.loader.systemd-boot.enable = true;
  fileSystems."/" = {
    label = "nixos";
    fsType = "ext4";
  };

  system.stateVersion = "26.05";
}
