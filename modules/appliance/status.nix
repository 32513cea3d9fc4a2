# What the host says of itself: on its consoles, to `brood doctor`, and through the node exporter.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (config.services.brood.appliance) statusOnConsole;
  program = lib.getExe (import ./program.nix pkgs);
  logins = [
    "autovt@tty1"
    "getty@tty1"
    "serial-getty@ttyS0"
  ];
in
{
  services.prometheus.exporters.node.extraFlags = [
    "--collector.textfile.directory=/run/brood-appliance/metrics"
  ];

  systemd = {
    services = lib.mkMerge [
      (lib.mkIf statusOnConsole (lib.genAttrs logins (_: { enable = false; })))
      {
        brood-status = {
          description = "Show this host's status";
          wantedBy = [ "multi-user.target" ];
          conflicts = lib.optionals statusOnConsole (map (name: "${name}.service") logins);
          serviceConfig = {
            ExecStart = "${program} status-service${lib.optionalString statusOnConsole " --console"}";
            Restart = "always";
            RestartSec = 5;
            Nice = 10;
          };
        };

        brood-smart = {
          description = "Ask each disk whether it is failing";
          serviceConfig = {
            Type = "oneshot";
            ExecStart = "${program} smart-service";
            TimeoutStartSec = "10min";
          };
        };
      }
    ];

    timers.brood-smart = {
      wantedBy = [ "timers.target" ];
      timerConfig = {
        OnActiveSec = "1min";
        OnUnitInactiveSec = "15min";
      };
    };
  };
}
