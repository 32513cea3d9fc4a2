# Watches a fleet, with the jobs of the package's prometheus.yml, and its alerts and dashboard as they are.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.brood-monitoring;
  inherit (config.services) grafana prometheus;
  inherit (prometheus) alertmanager;
  inherit (import ../common/hosts.nix lib) endpoint;
  hasReceiver = cfg.receiver != null;

  job = job_name: machines: portOf: {
    inherit job_name;
    scrape_interval = "15s";
    static_configs = lib.mapAttrsToList (host: it: {
      targets = [ (endpoint it.address (portOf it)) ];
      labels = { inherit host; };
    }) machines;
  };

  # Go takes a wildcard address for this machine.
  prometheusUrl = "http://${prometheus.listenAddress}:${toString prometheus.port}";
in
{
  imports = [ ./options.nix ];

  config = lib.mkIf cfg.enable {
    services = {
      prometheus = {
        enable = true;
        # A change of the host list then leaves no gap in the samples.
        enableReload = lib.mkDefault true;
        ruleFiles = [ ../../pkgs/brood/prometheus/alerts.yml ];
        scrapeConfigs = [
          (job "brood" cfg.hosts (_: cfg.metricsPort))
          (job "node" cfg.hosts (_: cfg.nodePort))
          (job "brood-gateway" cfg.gateways (it: it.port))
        ];

        alertmanagers = lib.mkIf hasReceiver [
          { static_configs = [ { targets = [ "${alertmanager.listenAddress}:${toString alertmanager.port}" ]; } ]; }
        ];
        alertmanager = lib.mkIf hasReceiver {
          enable = true;
          # It has no authentication, and whoever reaches it can silence every alert.
          listenAddress = lib.mkDefault "127.0.0.1";
          # Alone, it would still listen for peers on every address.
          extraFlags = lib.optional (alertmanager.clusterPeers == [ ]) "--cluster.listen-address=";
          configuration = lib.mkDefault {
            route = {
              receiver = "brood";
              # One message for a fault that a whole fleet has.
              group_by = [ "alertname" ];
            };
            receivers = [ (cfg.receiver // { name = "brood"; }) ];
          };
        };
      };

      grafana.provision = lib.mkIf grafana.enable {
        enable = true;
        datasources.settings.datasources = [
          {
            name = "brood";
            type = "prometheus";
            url = prometheusUrl;
          }
        ];
        dashboards.settings.providers = [
          {
            name = "brood";
            options.path = pkgs.writeTextDir "brood.json" (
              builtins.readFile ../../pkgs/brood/prometheus/dashboard.json
            );
          }
        ];
      };
    };
  };
}
