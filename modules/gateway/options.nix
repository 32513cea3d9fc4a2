{ lib, ... }:

let
  inherit (lib) mkOption types;
  inherit (import ../common/options.nix lib)
    file
    flag
    listenAddress
    optional
    origin
    port
    ;
in
{
  options.services.brood-gateway = {
    enable = lib.mkEnableOption "one address for a fleet of brood hosts. It takes over `services.haproxy`";

    hosts = (import ../common/hosts.nix lib).option ''
      The same list as the hosts' `services.brood.fleet.hosts`. A change is a reload, which drops no
      connection. HAProxy looks names up only as it starts or reloads.
    '';
    previewUrl = mkOption {
      type = origin;
      example = "https://sandboxes.example.com";
      description = ''
        Where clients reach the gateway, and the same as the hosts' `services.brood.previewUrl`. Previews and
        `E2B_DOMAIN` need a wildcard below the name, in DNS and in the certificate.
      '';
    };

    rollOutAddress = optional types.str "Where the roll-out reaches this machine over SSH. Null is its name in the flake.";

    address = listenAddress "[::]";
    port = port 443 "The port for clients.";
    openFirewall = lib.mkEnableOption "access to `port` from other machines";
    allowPlainHttp = flag "Whether keys may cross the network without TLS, as they safely can within a VPN.";
    tls = {
      certificateFile = optional types.str ''
        A PEM file on the machine, with the certificate that clients see and then its chain. Any address but
        the loopback needs it, or `allowPlainHttp`.
      '';
      keyFile = optional types.str "The certificate's private key, in PEM.";
    };

    caFile = file "A PEM file on the machine, with the certificate of the fleet's own authority.";
    certificateFile = file "The gateway's client certificate from that authority, which hosts see.";
    keyFile = file ''
      The certificate's private key. All these files reach HAProxy as systemd credentials, so they must exist when
      `haproxy.service` starts; restart that after a renewal.
    '';

    maxConnections = mkOption {
      # Each takes two descriptors, of the 524,288 that systemd allows a service.
      type = types.ints.between 1 200000;
      default = 20000;
      description = "The most connections from clients at once. Further ones wait.";
    };
    statusPort = port 7072 "A port on the loopback, through which HAProxy asks the hosts for their weights.";

    metrics = {
      enable = lib.mkEnableOption "HAProxy's Prometheus metrics at `/metrics`, without authentication";
      address = listenAddress "127.0.0.1";
      port = port 8404 "The port to listen on.";
      openFirewall = lib.mkEnableOption "access to `metrics.port` from other machines";
    };
  };
}
