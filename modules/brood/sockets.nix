# The daemon's further socket units, by name. It tells what each is for by its FileDescriptorName.
lib: cfg:

let
  # A switch ignores changes to a socket unit, so other settings make another unit.
  unit =
    name: description: socketConfig:
    lib.nameValuePair
      "brood-${name}-${lib.substring 0 8 (builtins.hashString "sha256" (builtins.toJSON socketConfig))}"
      {
        inherit description;
        wantedBy = [ "sockets.target" ];
        socketConfig = socketConfig // {
          Service = "brood.service";
          TriggerLimitIntervalSec = 0;
        };
      };

  local = path: access: {
    ListenStream = lib.replaceStrings [ "%" ] [ "%%" ] path;
    SocketGroup = access.group;
    SocketMode = access.mode;
    RemoveOnStop = true;
  };

  tcp = import ../common/tcp-socket.nix;

  api =
    name: listener: unit "listener-${name}" "brood API socket ${name}" (local listener.path listener);

  pool =
    name:
    { socket, ... }:
    unit "pool-${name}" "brood socket of the template ${name}" (
      (if lib.hasPrefix "/" socket.listen then local socket.listen socket else tcp socket.listen)
      // {
        FileDescriptorName = "pool.${name}";
      }
    );

  remote = unit "api" "brood API socket on TCP" (
    tcp "${cfg.api.address}:${toString cfg.api.port}"
    // lib.optionalAttrs (cfg.api.tls.certificateFile != null) { FileDescriptorName = "tls"; }
  );

  fleet = unit "fleet" "brood socket for gateways and peers" (
    tcp "${cfg.fleet.address}:${toString cfg.fleet.port}" // { FileDescriptorName = "fleet"; }
  );

  metrics = unit "metrics" "brood metrics socket" (
    tcp "${cfg.metrics.address}:${toString cfg.metrics.port}" // { FileDescriptorName = "metrics"; }
  );
in
lib.listToAttrs (
  lib.mapAttrsToList api cfg.listeners
  ++ lib.mapAttrsToList pool (lib.filterAttrs (_: template: template.socket != null) cfg.templates)
  ++ lib.optional cfg.api.enable remote
  ++ lib.optional cfg.fleet.enable fleet
  ++ lib.optional cfg.metrics.enable metrics
)
