{ config, lib, ... }:

let
  inherit (import ../common/options.nix lib)
    duration
    file
    listenAddress
    setting
    ;
  hosts = import ../common/hosts.nix lib;
  cfg = config.services.brood.fleet;
in
{
  options.services.brood.fleet = {
    enable = lib.mkEnableOption "this host's part in a fleet. Set `previewUrl` to the gateway's; `api` can stay off";
    name = lib.mkOption {
      type = lib.types.str;
      default = config.networking.hostName;
      defaultText = lib.literalExpression "config.networking.hostName";
      description = "This host's name in `hosts`.";
    };
    hosts = hosts.option ''
      Every host of the fleet, this one included, by a name that is a lower-case DNS label. A change is a
      reload, unless it is to this host's own id or port.
    '';

    address = listenAddress "[::]";
    port = lib.mkOption {
      type = lib.types.port;
      # With no entry of its own, an assertion says so.
      default = cfg.hosts.${cfg.name}.port or hosts.defaultPort;
      defaultText = lib.literalMD "this host's in `hosts`";
      description = "The port to listen on, with mutual TLS, for gateways and peers.";
    };
    openFirewall = lib.mkEnableOption "access to `fleet.port` from other machines";

    caFile = file ''
      A PEM file on the host, with the certificate of the fleet's own authority. Whoever has a certificate
      from it can reach the port.
    '';
    certificateFile = file ''
      This host's certificate from that authority, for both server and client use, with `name` as a DNS name.
    '';
    keyFile = file ''
      The certificate's private key. The three files reach the daemon as systemd credentials, so they must exist when
      `brood.service` starts; restart that after a renewal.
    '';

    timeout = setting duration "How long a merged listing waits for a peer.";

    monitoring = {
      enable = lib.mkEnableOption "brood's metrics and node-exporter's on every address, for `services.brood-monitoring`";
      openFirewall = lib.mkEnableOption "access to both metrics ports from other machines, without authentication";
    };
  };
}
