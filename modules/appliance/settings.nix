# The first-boot settings. They become files under /run, which the system's own services are told of here.
{
  config,
  lib,
  options,
  pkgs,
  ...
}:

let
  inherit (config) networking;
  inherit (config.services) brood;
  program = import ./program.nix pkgs;
  runtime = "/run/brood-appliance";

  isSet = option: option.highestPrio < (lib.mkOptionDefault null).priority;

  facts = {
    version = "brood ${lib.getVersion brood.package}, NixOS ${config.system.nixos.version}";
    inherit (brood.appliance) settings;
    # On each of these, a flake that speaks takes over. networkd decides the same for each port.
    declared = lib.attrNames (
      lib.filterAttrs (_: lib.id) {
        hostname = networking.hostName != "";
        dns = networking.nameservers != [ ];
        time_server = isSet options.networking.timeServers || config.services.timesyncd.servers != null;
        proxy = networking.proxy.envVars != { };
        api = brood.api.enable;
        preview_url = isSet options.services.brood.previewUrl;
      }
    );
    keys = lib.mapAttrs (_: key: key.sha256) brood.keys;
    certificates = lib.filterAttrs (_: file: file != null) {
      api = if brood.api.enable then brood.api.tls.certificateFile else null;
      fleet = if brood.fleet.enable then brood.fleet.certificateFile else null;
    };
    backup_max_hours = if brood.backup.enable then brood.backup.maxHours else null;
  };

  # A switch reaches the second before it restarts any service, so that none starts with what a flake has taken over.
  early = [
    "sysinit.target"
    "sysinit-reactivation.target"
  ];

  readers = [
    "brood-hostname.service"
    "nftables.service"
    "systemd-networkd.service"
    "systemd-resolved.service"
    "systemd-timesyncd.service"
  ];

  withProxy.serviceConfig.EnvironmentFile = [ "-${runtime}/proxy.env" ];

  https = (import ../common/tcp-socket.nix "[::]:443") // {
    FileDescriptorName = "tls";
    Service = "brood.service";
    TriggerLimitIntervalSec = 0;
  };
in
{
  environment = {
    systemPackages = [ program ];
    etc."brood/appliance.json".text = builtins.toJSON facts;
  };

  # NoCloud's files usually come on a CD, which must be there before the network starts.
  boot.initrd.availableKernelModules = [
    "ata_piix"
    "sr_mod"
  ];

  services = {
    brood.include = "${runtime}/brood.toml";
    openssh.authorizedKeysFiles = [ "${runtime}/ssh/%u" ];
  };

  # The port is closed while the API is off, since a sandbox's port could be published there.
  networking.firewall.extraInputRules = ''include "${runtime}/firewall/*.nft"'';

  systemd = {
    sockets.brood-https = lib.mkIf (!brood.api.enable) {
      description = "brood API socket from the host's settings";
      wantedBy = [ "sockets.target" ];
      unitConfig.ConditionPathExists = "${runtime}/tls.pem";
      socketConfig = https;
    };

    services = {
      brood-settings = {
        description = "Put this host's settings in force";
        wantedBy = early;
        after = [
          "local-fs.target"
          "systemd-udev-trigger.service"
        ];
        before = early ++ readers;
        unitConfig.DefaultDependencies = false;
        restartTriggers = [ config.environment.etc."brood/appliance.json".source ];
        serviceConfig = {
          Type = "oneshot";
          RemainAfterExit = true;
          ExecStart = "${lib.getExe program} settings-service";
          ImportCredential = "brood.settings";
          # SSH waits for this.
          TimeoutStartSec = "5min";
          # A flake may have put a login in place of the status.
          StandardError = "journal+console";
        };
      };

      brood = lib.mkMerge [
        withProxy
        {
          after = [ "brood-settings.service" ];
          serviceConfig.Sockets = lib.optional (!brood.api.enable) "brood-https.socket";
        }
      ];
      nix-daemon = withProxy;
      restic-backups-brood = lib.mkIf brood.backup.enable withProxy;
    };
  };
}
