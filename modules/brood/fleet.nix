# What a host in a fleet needs beside its settings and its socket.
{
  config,
  lib,
  options,
  ...
}:

let
  inherit (config.services) brood;
  inherit (brood) fleet;
  inherit (import ../common/checks.nix lib "brood") checkAddress checkIdentity require;
  hosts = import ../common/hosts.nix lib;

  checkPort =
    other:
    require [ "fleet" "port" ] (
      brood.${other}.enable -> fleet.port != brood.${other}.port
    ) "is ${toString fleet.port}, as is ${other}.port";

  hasPreviewUrl = options.services.brood.previewUrl.highestPrio < (lib.mkOptionDefault null).priority;
in
{
  config = lib.mkIf (brood.enable && fleet.enable) {
    assertions = lib.flatten [
      (require [ "fleet" "name" ] (
        fleet.hosts ? ${fleet.name}
      ) ''is "${fleet.name}", which is not in services.brood.fleet.hosts'')
      (hosts.check "brood" [ "fleet" "hosts" ] fleet.hosts)
      (checkAddress [ "fleet" ] fleet.address)
      (checkIdentity [ "fleet" ] fleet)
      (checkPort "api")
      (checkPort "metrics")
    ];

    warnings = lib.optional (!hasPreviewUrl) (
      "services.brood.previewUrl is unset, so previews point at ${brood.previewUrl} and not at the gateway: "
      + "set it to services.brood-gateway.previewUrl."
    );

    # The daemon reads who it is only as it starts.
    systemd.services.brood.restartTriggers = [
      fleet.name
      (fleet.hosts.${fleet.name}.id or "")
    ];

    services = lib.mkIf fleet.monitoring.enable {
      brood.metrics = {
        enable = true;
        address = lib.mkDefault "[::]";
        openFirewall = lib.mkIf fleet.monitoring.openFirewall true;
      };
      prometheus.exporters.node = {
        enable = true;
        openFirewall = lib.mkIf fleet.monitoring.openFirewall true;
      };
    };
  };
}
