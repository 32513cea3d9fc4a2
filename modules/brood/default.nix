{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.brood;
  templates = lib.filterAttrs (_: template: template.enable) cfg.templates;

  # A variable's name has no dot, so no two secrets get the same credential.
  credential = template: variable: "${template}.${variable}";
  escapeSpecifiers = lib.replaceStrings [ "%" ] [ "%%" ];

  # Each setting names a credential of its own name. With no dot in it, that is no template's.
  hostFiles = lib.filterAttrs (_: file: file != null) (
    lib.optionalAttrs cfg.api.enable {
      tls_certificate = cfg.api.tls.certificateFile;
      tls_key = cfg.api.tls.keyFile;
    }
    // {
      docker_config = cfg.dockerConfigFile;
    }
  );
  fleetFiles = lib.optionalAttrs cfg.fleet.enable {
    fleet_ca = cfg.fleet.caFile;
    fleet_certificate = cfg.fleet.certificateFile;
    fleet_key = cfg.fleet.keyFile;
  };
  remote = lib.mapAttrs (name: _: name) hostFiles // {
    preview_url = cfg.previewUrl;
    e2b_public_traffic = cfg.e2b.publicTraffic;
    registries = lib.mapAttrs (_: registry) cfg.registries;
  };

  registry =
    it:
    lib.filterAttrs (_: value: !(lib.elem value [ false [ ] ])) {
      mirrors_only = it.mirrorsOnly;
      ca_file = lib.mapNullable (file: "${file}") it.caFile;
      for_all_keys = it.forAllKeys;
      inherit (it) mirrors insecure;
    };

  credentials =
    hostFiles
    // fleetFiles
    // lib.concatMapAttrs (
      name: template:
      lib.mapAttrs' (variable: lib.nameValuePair (credential name variable)) template.secretEnv
    ) templates;

  gcRoots = "/nix/var/nix/gcroots/brood";
  runtime = lib.mapAttrs' (name: lib.nameValuePair "kernel-${name}") cfg.kernels // {
    inherit (cfg) package kernel agent;
  };
  paths = {
    kernel = "${cfg.kernel}/vmlinux";
    kernels = lib.mapAttrs (_: kernel: "${kernel}/vmlinux") cfg.kernels;
    agent = lib.getExe cfg.agent;
    inherit (cfg) include;
    gc_roots_dir = gcRoots;
    # Pools roll over when this changes, so it holds only what a worker runs.
    gc_root = "${pkgs.linkFarm "brood-runtime" runtime}";
  };

  table = name: template: {
    image = lib.defaultTo "docker-archive:${import ./archive.nix pkgs name template}" template.pull;
    startup = lib.mapNullable (it: { inherit (it) command ready timeout; }) template.startup;
    inherit (template) rehearse;
    memory_mib = template.memoryMiB;
    disk_mib = template.diskMiB;
    secret_env = lib.mapAttrs (variable: _: credential name variable) template.secretEnv;
    max_hot = template.maxHot;
    max_parked = template.maxParked;
    max_age = template.maxAge;
    idle_timeout = template.idleTimeout;
    limits = {
      inherit (template.limits) cpus processes;
      disk_mib_per_second = template.limits.diskMiBPerSecond;
      disk_iops = template.limits.diskIops;
      console_kib = template.limits.consoleKiB;
    };
    network = {
      enabled = template.network.enable;
      mbit_per_second = template.network.mbitPerSecond;
      inherit (template.network) allow deny connections;
    };
    socket = lib.mapNullable (socket: { inherit (socket) command user timeout; }) template.socket;
    inherit (template)
      kernel
      vcpus
      hot
      parked
      env
      ;
  };
  key = _: it: {
    inherit (it) sha256 admin;
    take_over = if it.takeOver then true else null;
    quotas = {
      inherit (it.quotas) sandboxes vcpus templates;
      memory_mib = it.quotas.memoryMiB;
      storage_mib = it.quotas.storageMiB;
    };
  };
  tables = {
    keys = lib.mapAttrs key cfg.keys;
    templates = lib.mapAttrs table templates;
  }
  // lib.optionalAttrs cfg.fleet.enable {
    "fleet.hosts" = (import ../common/hosts.nix lib).resolve cfg.fleet.hosts;
  };
  fleet = lib.optionalAttrs cfg.fleet.enable {
    inherit (cfg.fleet) name timeout;
    ca = "fleet_ca";
    certificate = "fleet_certificate";
    key = "fleet_key";
  };
  configFile = config.environment.etc."brood/config.toml".source;

  listeners = import ./sockets.nix lib (cfg // { inherit templates; });
  listenerUnits = map (name: "${name}.socket") (lib.attrNames listeners);
in
{
  imports = [
    ./assertions.nix
    ./backup-options.nix
    ./backup.nix
    ./e2b.nix
    ./fleet-options.nix
    ./fleet.nix
    ./key-options.nix
    ./network.nix
    ./options.nix
    ./stock-options.nix
    ./stock-templates.nix
  ];

  config = lib.mkIf cfg.enable {
    environment = {
      systemPackages = [ cfg.package ];
      etc."brood/config.toml".text = import ./toml.nix lib (
        cfg.settings // paths // remote // { inherit fleet; }
      ) tables;
    };

    # What the daemon would refuse fails the build, not the switch.
    system.checks = [
      (pkgs.runCommand "brood-config-check" { }
        "${lib.getExe cfg.package} config check ${configFile} >$out"
      )
    ];

    # udev would load the right one too, but perhaps after the daemon starts. The other fails harmlessly.
    boot.kernelModules = [
      "kvm-amd"
      "kvm-intel"
    ];

    networking.firewall.allowedTCPPorts =
      lib.concatMap (it: lib.optional (it.enable && it.openFirewall) it.port)
        [
          cfg.api
          cfg.fleet
          cfg.metrics
        ];

    users = {
      users.brood = {
        isSystemUser = true;
        group = "brood";
      };
      groups.brood = { };
    };

    # The units come from the package. NixOS ignores their [Install] sections.
    systemd = {
      packages = [ cfg.package ];

      tmpfiles.rules = [ "d ${gcRoots} 0755 brood brood -" ];

      sockets = listeners // {
        brood.wantedBy = [ "sockets.target" ];
        brood-zygote.wantedBy = [ "sockets.target" ];
      };

      services = {
        brood = {
          wantedBy = lib.optional cfg.startAtBoot "multi-user.target";
          # A socket cannot start while its service runs, so a new one starts within the restart.
          wants = listenerUnits;
          after = listenerUnits;
          path = [
            pkgs.e2fsprogs
            pkgs.erofs-utils
          ];
          # NixOS gives these only to login sessions. The daemon needs them to pull from registries.
          environment = lib.mapAttrs (_: escapeSpecifiers) config.networking.proxy.envVars;
          serviceConfig = {
            Sockets = [ "brood.socket" ] ++ listenerUnits;
            ReadWritePaths = [ gcRoots ];
            LoadCredential = lib.mapAttrsToList (name: file: "${name}:${escapeSpecifiers file}") credentials;
          };
          reloadTriggers = [ configFile ];
          restartTriggers = [ config.systemd.units."brood-zygote.service".text ];
          # A stop and a start would also stop the sockets, and drop the requests queued on them.
          stopIfChanged = false;
        };
        # It exits with the daemon, and the next daemon starts the new one.
        brood-zygote.restartIfChanged = false;
        # Stopping it drains the host, which only a shutdown may do: not a switch, nor a rollback to a
        # release without it.
        brood-drain = {
          restartIfChanged = false;
          unitConfig.X-StopOnRemoval = false;
        };
        # Restarting it would kill every sandbox.
        brood-workers.restartIfChanged = false;
      };
    };
  };
}
