{ lib, ... }:

let
  inherit (import ../common/options.nix lib) port;
  hosts = import ../common/hosts.nix lib;

  gateway.options = {
    inherit (hosts) address;
    port = port 8404 "The gateway's `services.brood-gateway.metrics.port`.";
  };
in
{
  options.services.brood-monitoring = {
    enable = lib.mkEnableOption "Prometheus with a fleet's targets and alerts, and the dashboard if `services.grafana` is enabled";
    hosts = hosts.option ''
      The same list as the hosts' `services.brood.fleet.hosts`. Each needs `fleet.monitoring`, and a firewall
      that lets this machine in.
    '';
    metricsPort = port 7071 "The hosts' `services.brood.metrics.port`.";
    nodePort = port 9100 "The port of their node-exporters.";
    receiver = lib.mkOption {
      type = lib.types.nullOr (lib.types.attrsOf lib.types.anything);
      default = null;
      example.webhook_configs = [ { url_file = "/run/credentials/alertmanager.service/url"; } ];
      description = ''
        Where Alertmanager sends the alerts: one of its receivers, without the name. With null there is no
        Alertmanager, and alerts show only in Prometheus.
      '';
    };
    gateways = lib.mkOption {
      type = lib.types.attrsOf (lib.types.submodule gateway);
      default = { };
      description = "The gateways, by name. Each needs `services.brood-gateway.metrics`.";
    };
  };
}
