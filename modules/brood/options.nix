{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (lib) mkOption types;
  inherit (import ../common/options.nix lib)
    duration
    flag
    optional
    origin
    setting
    ;
  ours = import ../../pkgs pkgs;

  package =
    name: description:
    mkOption {
      type = types.package;
      default = ours.${name};
      defaultText = lib.literalMD "this flake's `${name}`";
      inherit description;
    };

  listenerUrl =
    let
      inherit (config.services.brood) api;
      scheme = if api.tls.certificateFile == null then "http" else "https";
      name = lib.toLower config.networking.fqdnOrHostName;
      # No resolver knows the names below a bare host name, whereas clients know those below localhost.
      isNamed =
        !import ../common/is-loopback.nix api.address
        && builtins.match "[a-z0-9-]+[.][a-z0-9.-]*[a-z]" name != null;
    in
    "${scheme}://${if isNamed then name else "localhost"}:${toString api.port}";

  destinations =
    example: description:
    mkOption {
      type = types.listOf types.str;
      default = [ ];
      example = [ example ];
      inherit description;
    };

  registry.options = {
    reference = mkOption {
      type = types.str;
      description = "The image, as `HOST/NAME@sha256:DIGEST`. A tag can move, and is refused.";
    };
    hash = mkOption {
      type = types.str;
      description = ''
        Nix's hash of the fetched archive. Set it to `lib.fakeHash` whenever the reference changes, and
        copy the right one from the error.
      '';
    };
  };

  registryAccess.options = {
    mirrors = mkOption {
      type = types.listOf types.str;
      default = [ ];
      example = [ "mirror.example.com:5000/hub" ];
      description = ''
        Each `HOST[:PORT][/PREFIX]`, tried in order before the registry. A mirror's own entry in `registries`
        says how to reach it.
      '';
    };
    mirrorsOnly = flag "Whether to ask only the mirrors, and never the registry itself.";
    caFile = optional types.path ''
      PEM certificates to trust for the registry, beside those of `security.pki`. The user `brood` must be able to read them.
    '';
    insecure = flag "Whether to speak plain HTTP to the registry.";
    forAllKeys = flag "Whether keys that are not admins' may pull from the registry even at a private address.";
  };

  startup.options = {
    command = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "A program and its arguments. It runs on in every sandbox, as a background command.";
    };
    ready = mkOption {
      type = types.listOf types.str;
      default = [ ];
      description = "A program that is run until it exits with 0. Without one, `command` has to exit with 0.";
    };
    timeout = setting duration "How long the start-up may take, up to `1h`.";
  };

  template.options = {
    enable = mkOption {
      type = types.bool;
      default = true;
      description = "Whether to declare this template.";
    };

    image = optional types.path ''
      An image from `dockerTools`, built or streamed, or an archive from `docker save`.
    '';
    packages = optional (types.listOf types.package) ''
      Packages to make an image of. It also gets `/bin/sh`, `/usr/bin/env`, CA certificates, `/tmp` and
      a user `user`.
    '';
    registry = optional (types.submodule registry) ''
      An image in a public registry. The machine that builds the system fetches it, not the host.
    '';
    pull = optional types.nonEmptyStr ''
      The name of an image in a registry, such as `python:3.12`. The host pulls it at run time, so it is not
      in the system's closure.
    '';

    kernel = optional types.str "The name of one of `kernels`. Null is `services.brood.kernel`.";
    startup = optional (types.submodule startup) ''
      What runs once, before the snapshot that sandboxes start from. It needs `command`, `ready` or both.
    '';
    rehearse = optional (types.listOf (types.nonEmptyListOf types.str)) ''
      Up to 8 commands that are like a sandbox's first, each a program and its arguments. A pool's members have
      their files and memory ready.
    '';

    vcpus = setting (types.ints.between 1 32) "Each sandbox's vCPUs.";
    memoryMiB = setting (types.ints.between 64 524288) "Each sandbox's memory.";
    diskMiB = setting (types.ints.between 16 1048576) "The size of each sandbox's writable disk.";

    hot = optional types.ints.unsigned ''
      The fewest pool members that wait running. With no pool option set, the pool is left to the API.
    '';
    parked = optional types.ints.unsigned "The fewest pool members that wait with their vCPUs stopped.";
    maxHot = optional types.ints.unsigned "How far the hot tier grows when creates miss it.";
    maxParked = optional types.ints.unsigned "How far the parked tier grows when creates miss it.";
    maxAge = setting (types.either (types.enum [
      "0s"
    ]) duration) "No member gets older, unless it is `0s`.";
    idleTimeout = optional duration ''
      Scales the pool to zero: it is empty until a create, and again this long after the last.
    '';

    limits = {
      cpus = optional (types.numbers.between 0.01 64) "Each sandbox's share of the host's CPUs.";
      processes = optional (types.ints.between 1 4194304) "Each sandbox's processes and threads.";
      diskMiBPerSecond = optional (types.ints.between 1 1048576) "Each sandbox's disk traffic.";
      diskIops = optional (types.ints.between 1 10000000) "Each sandbox's disk requests a second.";
      consoleKiB = setting (types.ints.between 1 256) "How much of each sandbox's console is kept.";
    };

    network = {
      enable = mkOption {
        type = types.bool;
        default = true;
        description = "Whether the template's sandboxes have a network. A create can ask for another policy than this one.";
      };
      allow = destinations "*.example.com" ''
        Addresses, ranges and names. Unless it is empty, only these are reached. `0.0.0.0/0` is the internet,
        and a private range is reached only by an entry that lies within it.
      '';
      deny = destinations "203.0.113.0/24" "Addresses, ranges and names that are never reached, whatever `allow` says.";
      mbitPerSecond = optional (types.ints.between 1 1000000) "Each sandbox's traffic, in each direction.";
      connections = setting (types.ints.between 1 4096) "How many connections each sandbox has open at once.";
    };

    socket = optional (types.submodule poolSocket) ''
      A socket on which each connection gets a fresh sandbox, as the stdin and stdout of a command.
    '';

    env = mkOption {
      type = types.attrsOf types.str;
      default = { };
      description = "Variables for every command. They are in the Nix store, which all users can read.";
    };
    secretEnv = mkOption {
      # Not a Nix path, which would be copied into the store.
      type = types.attrsOf types.str;
      default = { };
      example.API_TOKEN = "/var/lib/secrets/api-token";
      description = ''
        Variables whose values are in files on the host, which only root needs to read. They reach the
        daemon as systemd credentials, and each sandbox after its restore. The files must exist when
        `brood.service` starts; restart it after changing one.
      '';
    };
  };

  poolSocket.options = access // {
    listen = mkOption {
      type = types.str;
      example = "127.0.0.1:9000";
      description = "A path, or a TCP address and port. It has no authentication, and the firewall is not opened.";
    };
    command = mkOption {
      type = types.nonEmptyListOf types.str;
      description = "The program and its arguments. Its standard error is dropped.";
    };
    user = optional types.str "Who runs the command in the sandbox. Null is the image's user.";
    timeout = optional duration "Ends a connection's sandbox after this long.";
  };

  listener.options = access // {
    path = mkOption {
      type = types.str;
      example = "/run/ci/brood.sock";
      description = "Where the socket is. Missing folders are made.";
    };
  };

  access = {
    group = mkOption {
      type = types.str;
      default = "brood";
      description = "The socket's group.";
    };
    mode = mkOption {
      type = types.strMatching "0[0-7]{3}" // {
        description = "octal mode such as 0660";
      };
      default = "0660";
      description = "The socket's permissions.";
    };
  };
in
{
  options.services.brood = {
    enable = lib.mkEnableOption "brood, which runs commands in fresh microVMs";

    package = package "brood" "The CLI, daemon, zygote, `brood-net` and units.";
    agent = package "brood-agent" "The guests' PID 1, linked statically.";
    kernel = package "guest-kernel-minimal" ''
      The guests' kernel: a package with an uncompressed `vmlinux`. `guest-kernel-full` adds what Docker
      and nftables need inside a guest.
    '';
    kernels = mkOption {
      type = types.attrsOf types.package;
      default.full = ours.guest-kernel-full;
      defaultText = lib.literalMD "`full`, which is this flake's `guest-kernel-full`";
      description = ''
        Further kernels, which templates ask for by name. Setting any replaces the default, and a change
        renews every pool.
      '';
    };

    registries = mkOption {
      type = types.attrsOf (types.submodule registryAccess);
      default = { };
      description = "How the host reaches registries, by `HOST[:PORT]`. One that is not listed is asked over HTTPS.";
    };
    # Not a Nix path, which would be copied into the store.
    dockerConfigFile = optional types.str ''
      A file on the host with its logins for registries, in the form of Docker's `config.json`. It reaches the
      daemon as a systemd credential, so it must exist when `brood.service` starts; restart that after a change.
    '';

    include = mkOption {
      type = types.nullOr types.str;
      default = null;
      internal = true;
      description = "The configuration's `include`, through which an appliance's settings reach the daemon.";
    };

    startAtBoot = mkOption {
      type = types.bool;
      default = true;
      description = "Whether to fill the pools at boot. Otherwise the first request starts the daemon.";
    };

    templates = mkOption {
      type = types.attrsOf (types.submodule template);
      default = { };
      description = ''
        Templates and their pools, each from exactly one of `image`, `packages`, `registry` and `pull`.
        The API refuses to change these, and those made through it are left alone.
      '';
    };

    listeners = mkOption {
      type = types.attrsOf (types.submodule listener);
      default = { };
      description = ''
        Unix sockets that serve the API beside `/run/brood/api.sock`. Whoever can connect to one can do
        everything.
      '';
    };

    api = {
      enable = lib.mkEnableOption "the API, the E2B protocol and preview URLs on TCP, for clients with a key from `brood key create`";
      address = mkOption {
        type = types.str;
        default = "127.0.0.1";
        example = "[::]";
        description = "The address to listen on. Any but the loopback needs `tls`, or `allowPlainHttp`.";
      };
      port = mkOption {
        type = types.port;
        default = 7070;
        description = "The port to listen on.";
      };
      openFirewall = lib.mkEnableOption "access to `api.port` from other machines";
      allowPlainHttp = mkOption {
        type = types.bool;
        default = false;
        description = "Whether keys may cross the network without TLS, as they safely can within a VPN.";
      };
      # Not Nix paths, which would be copied into the store.
      tls = {
        certificateFile = optional types.str ''
          A PEM file on the host, with the certificate and then its chain. With it, the port speaks only TLS.
          It must exist when `brood.service` starts; restart that after a renewal.
        '';
        keyFile = optional types.str ''
          The certificate's private key, in PEM. Both files reach the daemon as systemd credentials, so only root needs to
          read them.
        '';
      };
    };

    previewUrl = mkOption {
      type = origin;
      default = listenerUrl;
      defaultText = lib.literalMD ''
        the scheme and port of `api`, at `networking.fqdn`; at `localhost` on the loopback or with no domain
      '';
      example = "https://sandboxes.example.com";
      description = ''
        A preview's URL is this with `PORT-ID.` before the name, so DNS and the certificate need a wildcard
        below that name.
      '';
    };

    e2b = {
      domain = mkOption {
        type = types.nullOr (
          types.strMatching "[a-z0-9.-]*[a-z]" // { description = "lower-case host name"; }
        );
        default = null;
        example = "sandboxes.example.com";
        description = ''
          What clients set `E2B_DOMAIN` to. It puts `api` on port 443 of every address, opens that, and sets
          `previewUrl`. It needs `api.tls`, and a wildcard below the name in DNS and in the certificate.
          For `E2B_API_URL` with `E2B_SANDBOX_URL`, `api.enable` is enough.
        '';
      };
      publicTraffic = mkOption {
        type = types.bool;
        default = true;
        description = ''
          Whether the ports of an E2B client's sandbox answer anybody who has their host name, unless the client
          says otherwise. Without it, they always need a token.
        '';
      };
    };

    metrics = {
      enable = lib.mkEnableOption "Prometheus metrics at `/metrics`, over TCP and without authentication";
      address = mkOption {
        type = types.str;
        default = "127.0.0.1";
        example = "[::]";
        description = "The address to listen on.";
      };
      port = mkOption {
        type = types.port;
        default = 7071;
        description = "The port to listen on.";
      };
      openFirewall = lib.mkEnableOption "access to `metrics.port` from other machines";
    };

    settings = {
      memory_overcommit = setting (types.numbers.between 0.01 100) ''
        How many times over the host's memory is promised to sandboxes. Above 1, a sandbox may be ended for lack of memory.
      '';
      memory_reserve_mib = setting types.ints.u32 "Memory that is left to the rest of the host.";
      disk_reserve_mib = setting types.ints.u32 "With less room on the disk, creates and builds are refused.";
      history = setting types.ints.u16 "How many ended sandboxes are remembered for each key, and as many ended runs.";
      worker_cpus = setting (
        types.strMatching "[0-9]+([-,][0-9]+)*" // { description = "CPU list such as 2-7,10"; }
      ) "The CPUs that VMs run on.";
      shrink_interval = setting duration "How often a pool that has grown gives up half of its unused members.";
      max_sandboxes = setting types.ints.positive "The most sandboxes at once.";
      blank_workers = setting types.ints.u8 "How many jailed workers wait for each size of VM.";
      spawn_budget = setting types.ints.positive "The most pool members that start at once on the host.";
      spawns_per_pool = setting types.ints.positive "The most members that start at once in one pool.";
      ready_timeout = setting duration "How long a worker or guest gets to become ready.";
      probe_interval = setting duration "How often each pool member is probed.";
      probe_timeout = setting duration "How long a member gets to answer its probe.";
      pull_cache_mib = setting types.ints.u32 "How much of what was pulled from registries is kept.";
      step_cache_mib = setting types.ints.u32 "How much of what the steps of Dockerfiles left is kept.";
      pull_timeout = setting duration "How long a registry may stay silent during a pull.";
      drain_timeout = setting duration ''
        How long a drain, and so a shutdown, waits before it pauses the sandboxes that are left, up to `10m`.
      '';
      reattach_timeout = setting duration "How long a command waits for its client after the daemon restarts.";
    };
  };
}
