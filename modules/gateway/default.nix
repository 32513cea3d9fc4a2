# A fleet's gateway: NixOS's HAProxy, with the text of haproxy.nix.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.brood-gateway;
  hosts = import ../common/hosts.nix lib;
  checks = import ../common/checks.nix lib "brood-gateway";

  hasTls = cfg.tls.certificateFile != null;
  bind = it: "${it.address}:${toString it.port}";

  # HAProxy looks for a certificate's key under the same name with ".key" after it.
  credentials = lib.filterAttrs (_: file: file != null) {
    "ca.pem" = cfg.caFile;
    "identity.pem" = cfg.certificateFile;
    "identity.pem.key" = cfg.keyFile;
    "public.pem" = cfg.tls.certificateFile;
    "public.pem.key" = cfg.tls.keyFile;
  };
  credential = name: "/run/credentials/haproxy.service/${name}";

  ports = {
    inherit (cfg) port statusPort;
  }
  // lib.optionalAttrs cfg.metrics.enable { "metrics.port" = cfg.metrics.port; };
in
{
  imports = [ ./options.nix ];

  config = lib.mkIf cfg.enable {
    assertions = lib.flatten [
      (hosts.check "brood-gateway" [ "hosts" ] cfg.hosts)
      (checks.checkApiPort [ ] cfg)
      (checks.checkIdentity [ ] cfg)
      (checks.checkAddress [ "metrics" ] cfg.metrics.address)
      (checks.checkDistinct [ ] ports toString (port: names: "has ${port} for ${names}"))
    ];

    services.haproxy = {
      enable = true;
      config = import ./haproxy.nix {
        inherit (cfg) maxConnections statusPort;
        hosts = hosts.resolve cfg.hosts;
        listen = bind cfg;
        certificate = if hasTls then credential "public.pem" else null;
        identity = credential "identity.pem";
        ca = credential "ca.pem";
        domain = lib.head (builtins.match "https?://([^:]+).*" cfg.previewUrl);
        metrics = if cfg.metrics.enable then bind cfg.metrics else null;
      };
    };

    systemd.services.haproxy = {
      # A host whose name does not resolve at the start stays down until the next reload.
      wants = [ "network-online.target" ];
      after = [ "network-online.target" ];
      # HAProxy reads the file in /etc again on a reload, but NixOS's own unit does not change with it.
      reloadTriggers = [ config.environment.etc."haproxy.cfg".source ];
      # A new HAProxy needs a restart. A stop would leave the port closed for the whole switch.
      stopIfChanged = false;
      serviceConfig = {
        LoadCredential = lib.mapAttrsToList (
          name: file: "${name}:${lib.replaceStrings [ "%" ] [ "%%" ] file}"
        ) credentials;
        # HAProxy keeps its configuration when the new one is bad. This makes the reload fail too. systemd hides
        # the credentials from a reload's commands, even a privileged one, so it runs among HAProxy's own mounts.
        ExecReload = lib.mkBefore [
          "+${lib.getExe' pkgs.util-linux "nsenter"} --mount --target $MAINPID ${lib.getExe config.services.haproxy.package} -c -f /etc/haproxy.cfg"
        ];
        # With mounts of its own making, a compromised HAProxy could choose what root runs there.
        RestrictNamespaces = true;
      };
    };

    networking.firewall.allowedTCPPorts =
      lib.concatMap (it: lib.optional (it.enable && it.openFirewall) it.port)
        [
          cfg
          cfg.metrics
        ];
  };
}
