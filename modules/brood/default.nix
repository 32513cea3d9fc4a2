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

  gcRoots = "/nix/var/nix/gcroots/brood";
  paths = {
    kernel = "${cfg.kernel}/vmlinux";
    agent = lib.getExe cfg.agent;
    gc_roots_dir = gcRoots;
    # Pools roll over when this changes, so it holds only what a worker runs.
    gc_root = "${pkgs.linkFarm "brood-runtime" { inherit (cfg) package kernel agent; }}";
  };

  table = name: template: {
    image = "docker-archive:${import ./archive.nix pkgs name template}";
    memory_mib = template.memoryMiB;
    disk_mib = template.diskMiB;
    secret_env = lib.mapAttrs (variable: _: credential name variable) template.secretEnv;
    inherit (template)
      vcpus
      hot
      parked
      env
      ;
  };
  configFile = config.environment.etc."brood/config.toml".source;

  # A switch ignores changes to a socket unit, so other settings make another unit.
  listenerName =
    name: listener:
    "brood-listener-${name}-${
      lib.substring 0 8 (builtins.hashString "sha256" (builtins.toJSON listener))
    }";
  listeners = lib.mapAttrs' (
    name: listener:
    lib.nameValuePair (listenerName name listener) {
      description = "brood API socket ${name}";
      wantedBy = [ "sockets.target" ];
      socketConfig = {
        ListenStream = escapeSpecifiers listener.path;
        SocketGroup = listener.group;
        SocketMode = listener.mode;
        Service = "brood.service";
        RemoveOnStop = true;
        TriggerLimitIntervalSec = 0;
      };
    }
  ) cfg.listeners;
  listenerUnits = map (name: "${name}.socket") (lib.attrNames listeners);
in
{
  imports = [
    ./assertions.nix
    ./options.nix
  ];

  config = lib.mkIf cfg.enable {
    environment = {
      systemPackages = [ cfg.package ];
      etc."brood/config.toml".text = import ./toml.nix lib (cfg.settings // paths) (
        lib.mapAttrs table templates
      );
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
          serviceConfig = {
            Sockets = [ "brood.socket" ] ++ listenerUnits;
            ReadWritePaths = [ gcRoots ];
            LoadCredential = lib.flatten (
              lib.mapAttrsToList (
                name: template:
                lib.mapAttrsToList (
                  variable: file: "${credential name variable}:${escapeSpecifiers file}"
                ) template.secretEnv
              ) templates
            );
          };
          reloadTriggers = [ configFile ];
          # A stop and a start would also stop the sockets, and drop the requests queued on them.
          stopIfChanged = false;
        };
        brood-zygote.stopIfChanged = false;
        # Restarting it would kill every sandbox.
        brood-workers.restartIfChanged = false;
      };
    };
  };
}
