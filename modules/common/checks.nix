# The assertions that the modules share. An option is given as its path below services.SERVICE.
lib: service:

rec {
  require = option: assertion: complaint: {
    inherit assertion;
    message = "services.${lib.showOption ([ service ] ++ option)} ${complaint}.";
  };
  matches = pattern: text: builtins.match pattern text != null;
  ipAddress = "([0-9.]+|[[][0-9a-fA-F:.]+])";
  each = set: check: lib.flatten (lib.mapAttrsToList check set);

  checkName =
    option:
    require option (matches "[a-z0-9][a-z0-9._-]{0,63}" (
      lib.last option
    )) "has a bad name: use 1 to 64 of a-z, 0-9, '.', '_' and '-', starting with a letter or digit";

  checkCredential = option: file: [
    # The value is not shown, since it may be the secret itself.
    (require option (lib.hasPrefix "/" file) "must be the absolute path of a file on the host")
    # systemd takes such a path for a credential, and then fails to start the service.
    (require option (matches "[^[:space:]\\]*" file)
      "has a space or a backslash in its path: rename the file"
    )
  ];

  checkSecretFile = option: file: [
    (checkCredential option file)
    (require option (
      !lib.hasPrefix "${builtins.storeDir}/" file
    ) "is in the Nix store, which all users can read: name a file outside it")
  ];

  checkAddress =
    option: address:
    require (option ++ [ "address" ]) (matches ipAddress address)
      "is ${address}: give an IPv4 address, or an IPv6 one in brackets";

  # A port on which clients show their keys.
  checkApiPort =
    option:
    {
      address,
      tls,
      allowPlainHttp,
      ...
    }:
    let
      below = path: option ++ [ "tls" ] ++ path;
    in
    [
      (checkAddress option address)
      (require option (tls.certificateFile != null || allowPlainHttp || import ./is-loopback.nix address)
        "would take keys in the clear on ${address}: set tls.certificateFile and tls.keyFile, or allowPlainHttp"
      )
      (require (below [ ]) (
        (tls.certificateFile == null) == (tls.keyFile == null)
      ) "needs both certificateFile and keyFile")
      (lib.optional (tls.certificateFile != null) (
        checkCredential (below [ "certificateFile" ]) tls.certificateFile
      ))
      (lib.optional (tls.keyFile != null) (checkSecretFile (below [ "keyFile" ]) tls.keyFile))
    ];

  # The files with which a machine takes part in the fleet's mutual TLS.
  checkIdentity = option: files: [
    (checkCredential (option ++ [ "caFile" ]) files.caFile)
    (checkCredential (option ++ [ "certificateFile" ]) files.certificateFile)
    (checkSecretFile (option ++ [ "keyFile" ]) files.keyFile)
  ];

  # No two members of the set may have the same `valueOf`. One pass, since a fleet can have thousands.
  checkDistinct =
    option: set: valueOf: complaint:
    lib.mapAttrsToList (
      value: names:
      require option (lib.length names == 1) (complaint value (lib.concatStringsSep " and " names))
    ) (lib.groupBy (name: valueOf set.${name}) (lib.attrNames set));
}
