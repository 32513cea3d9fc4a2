# An ordinary NixOS server that also runs brood.
{ pkgs, ... }:

{
  services.brood = {
    enable = true;
    settings.max_sandboxes = 200;

    templates = {
      python = {
        packages = [
          pkgs.coreutils
          pkgs.python3
        ];
        memoryMiB = 512;
        hot = 2;
        parked = 8;
        maxHot = 16;
        limits.cpus = 0.5;
        # It reaches these names, and nothing else.
        network = {
          allow = [
            "example.com"
            "*.example.com"
          ];
          mbitPerSecond = 100;
        };
        # Each connection is a Python program, and gets its output back.
        socket = {
          listen = "/run/python.sock";
          command = [ "python3" ];
          timeout = "1m";
        };
        env.PYTHONUNBUFFERED = "1";
        secretEnv.API_TOKEN = "/var/lib/secrets/api-token";
      };

      # Its pool is left to `brood pool set`.
      tiny.image = pkgs.dockerTools.buildLayeredImage {
        name = "tiny";
        contents = [ pkgs.busybox ];
      };
    };

    # For clients with a key. The certificate is for the host's name, and with a wildcard for previews.
    api = {
      enable = true;
      address = "[::]";
      port = 7443;
      openFirewall = true;
      tls = {
        certificateFile = "/var/lib/secrets/brood.crt";
        keyFile = "/var/lib/secrets/brood.key";
      };
    };
    previewUrl = "https://sandboxes.example.com:7443";

    listeners.ci = {
      path = "/run/ci/brood.sock";
      group = "ci";
    };
  };

  users = {
    groups.ci = { };
    # Members of the group may use the API.
    users.operator = {
      isNormalUser = true;
      extraGroups = [ "brood" ];
    };
  };

  nixpkgs.hostPlatform = "x86_64-linux";
  boot.loader.systemd-boot.enable = true;
  fileSystems."/" = {
    label = "root";
    # With reflinks, a sandbox's disk is cloned without copying.
    fsType = "xfs";
  };
  system.stateVersion = "26.05";
}
