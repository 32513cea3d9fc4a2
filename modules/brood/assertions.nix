# What the options' types cannot say. Each message starts with the option at fault.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  cfg = config.services.brood;
  inherit (pkgs.stdenv.hostPlatform) system;

  inherit (import ../common/checks.nix lib "brood")
    checkApiPort
    checkDistinct
    checkName
    checkSecretFile
    each
    ipAddress
    matches
    require
    ;

  hour = 60 * 60 * 1000;
  milliseconds =
    duration:
    let
      parts = builtins.match "([0-9]+)(.+)" duration;
      unit = {
        ms = 1;
        s = 1000;
        m = 60 * 1000;
        h = hour;
      };
    in
    lib.toInt (lib.head parts) * unit.${lib.last parts};

  checkApi = api: [
    (checkApiPort [ "api" ] api)
    (require [ "api" "port" ] (
      cfg.metrics.enable -> api.port != cfg.metrics.port
    ) "is ${toString api.port}, as is metrics.port")
  ];

  checkKey =
    name: _:
    checkName [
      "keys"
      name
    ];

  checkKernel =
    name: _:
    checkName [
      "kernels"
      name
    ];

  checkRegistry =
    host: registry:
    let
      option = [
        "registries"
        host
      ];
      hostAndPort = "([A-Za-z0-9.-]+|${ipAddress})(:[0-9]{1,5})?";
      checkMirror =
        mirror:
        require (option ++ [ "mirrors" ]) (matches "${hostAndPort}(/.+)?" mirror)
          "has ${mirror}: give HOST[:PORT][/PREFIX], with no scheme";
    in
    [
      (require option (matches hostAndPort host) "has a bad name: give HOST[:PORT], with no scheme")
      (require option (registry.mirrorsOnly -> registry.mirrors != [ ]) "has mirrorsOnly, but no mirrors")
      (map checkMirror registry.mirrors)
    ];

  checkStartup = option: startup: [
    (require option (startup.command ++ startup.ready != [ ]) "needs command, ready or both")
    (lib.optional (startup.timeout != null) (
      require (option ++ [ "timeout" ]) (
        milliseconds startup.timeout <= hour
      ) "is ${startup.timeout}: the most is 1h"
    ))
  ];

  checkTemplate =
    name: template:
    let
      option = [
        "templates"
        name
      ];
      sources = lib.filter (source: template.${source} != null) [
        "image"
        "packages"
        "registry"
        "pull"
      ];
      size = key: lib.defaultTo 0 template.${key};
      members = lib.max (size "hot") (size "maxHot") + lib.max (size "parked") (size "maxParked");
      checkMaximum =
        minimum: maximum:
        require (option ++ [ maximum ]) (
          size maximum == 0 || size maximum >= size minimum
        ) "is below ${minimum}";
      checkSocket =
        socket:
        if lib.hasPrefix "/" socket.listen then
          checkPath (option ++ [ "socket" ]) socket.listen socket.group
        else
          require (option ++ [ "socket" ]) (matches "(${ipAddress}:)?[0-9]{1,5}" socket.listen)
            "listens on ${socket.listen}: give a path, a port, or ADDRESS:PORT";
      checkVariable =
        set: variable:
        require (option ++ [ set ] ++ [ variable ]) (matches "[A-Za-z_][A-Za-z0-9_]{0,127}" variable)
          "has a bad name: use 1 to 128 letters, digits and '_', not starting with a digit";
      checkSecret =
        variable: file:
        let
          secret = option ++ [ "secretEnv" ] ++ [ variable ];
        in
        [
          (checkVariable "secretEnv" variable)
          (checkSecretFile secret file)
          (require secret (!template.env ? ${variable}) "is also in env: remove one of them")
        ];
      # The form alone. `brood config check` knows the rest, and fails the build.
      checkDestinations =
        list:
        map (
          entry:
          require (option ++ [ "network" ] ++ [ list ])
            (matches "[0-9.]+/[0-9]{1,2}|([*][.])?[A-Za-z0-9_.-]+" entry)
            "has ${entry}: give an IPv4 address, a range, a name, or *.NAME"
        ) template.network.${list};
    in
    [
      (checkName option)
      (require option (lib.length sources == 1) (
        "needs exactly one of image, packages, registry and pull, but has "
        + (if sources == [ ] then "none" else lib.concatStringsSep " and " sources)
      ))
      (require option (
        members <= 1024
      ) "has ${toString members} hot and parked members: the most is 1024")
      (lib.optional (template.registry != null) (
        require (option ++ [ "registry" ])
          (matches "[^@ ]+@sha256:[0-9a-f]{64}" template.registry.reference)
          "has the reference ${template.registry.reference}: pin it by digest, as HOST/NAME@sha256:DIGEST"
      ))
      (lib.optional (template.kernel != null) (
        require (option ++ [ "kernel" ]) (
          cfg.kernels ? ${template.kernel}
        ) "is ${template.kernel}, which is not in services.brood.kernels"
      ))
      (lib.optional (template.startup != null) (checkStartup (option ++ [ "startup" ]) template.startup))
      (lib.optional (template.rehearse != null) (
        require (option ++ [ "rehearse" ]) (
          lib.length template.rehearse <= 8
        ) "has ${toString (lib.length template.rehearse)} commands: the most is 8"
      ))
      (checkMaximum "hot" "maxHot")
      (checkMaximum "parked" "maxParked")
      (lib.optional (template.socket != null) (checkSocket template.socket))
      (checkDestinations "allow")
      (checkDestinations "deny")
      (map (checkVariable "env") (lib.attrNames template.env))
      (each template.secretEnv checkSecret)
    ];

  templates = lib.filterAttrs (_: template: template.enable) cfg.templates;
  # By what has it: a listener, or a template's socket.
  paths =
    lib.mapAttrsToList (name: it: {
      inherit name;
      inherit (it) path;
      kind = "listeners";
    }) cfg.listeners
    ++ lib.mapAttrsToList (name: it: {
      inherit name;
      path = it.socket.listen or null;
      kind = "templates";
    }) templates;

  checkListener = name: { path, group, ... }: [
    (checkName [
      "listeners"
      name
    ])
    (checkPath [ "listeners" name ] path group)
  ];

  checkPath =
    option: path: group:
    let
      isRival =
        it:
        it.path == path
        &&
          [
            it.kind
            it.name
          ] != lib.take 2 option;
      rivals = map (it: it.name) (lib.filter isRival paths);
    in
    [
      # The kernel's limit is 108 bytes with the terminator.
      (require option (matches "/[^[:space:]]{1,106}" path)
        "has the path ${path}: it must be absolute, without spaces, and at most 107 bytes"
      )
      (require option (
        !matches "(/var)?/run/brood/((api|net|zygote)\\.sock|workers(/.*)?)" path
      ) "has the path ${path}, which brood itself uses")
      (require option (rivals == [ ]) "shares the path ${path} with ${lib.concatStringsSep ", " rivals}")
      (require option (lib.any (it: it.name == group) (
        lib.attrValues config.users.groups
      )) "has the group ${group}, which is not in users.groups")
    ];

  checkSetting =
    name: value:
    let
      # brood-drain.service has 28 minutes in which to wait, and then to pause.
      most = if name == "drain_timeout" then "10m" else "24h";
    in
    lib.optional (lib.isString value && name != "worker_cpus") (
      require [ "settings" name ] (
        milliseconds value <= milliseconds most
      ) "is ${value}: the most is ${most}"
    );
in
{
  assertions = lib.mkIf cfg.enable (
    [ (require [ ] (system == "x86_64-linux") "runs on x86_64-linux, not on ${system}") ]
    ++ lib.optionals cfg.api.enable (lib.flatten (checkApi cfg.api))
    ++ lib.optionals (cfg.e2b.domain != null) [
      (require [ "e2b" "domain" ] (
        cfg.api.enable && (cfg.api.tls.certificateFile != null || cfg.api.port != 443)
      ) "needs api.tls, or a proxy that ends TLS and another api.port")
      (require [ "e2b" "domain" ] (
        cfg.previewUrl == "https://${cfg.e2b.domain}"
      ) "is ${cfg.e2b.domain}, but the SDKs would look for sandboxes below ${cfg.previewUrl}: leave previewUrl unset")
    ]
    ++ lib.optionals (cfg.dockerConfigFile != null) (
      lib.flatten (checkSecretFile [ "dockerConfigFile" ] cfg.dockerConfigFile)
    )
    ++ each cfg.keys checkKey
    ++ checkDistinct [ "keys" ] cfg.keys (key: key.sha256) (
      _: names: "has the same sha256 for ${names}: give each a key of its own, from `brood key generate`"
    )
    ++ each cfg.kernels checkKernel
    ++ each cfg.registries checkRegistry
    ++ each templates checkTemplate
    ++ each cfg.listeners checkListener
    ++ each cfg.settings checkSetting
  );
}
