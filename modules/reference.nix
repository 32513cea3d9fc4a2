# docs/reference/options.md, from the modules' own declarations.
lib:

let
  inherit
    (lib.evalModules {
      modules = [
        ./appliance/options.nix
        ./brood/backup-options.nix
        ./brood/fleet-options.nix
        ./brood/key-options.nix
        ./brood/options.nix
        ./brood/stock-options.nix
        ./gateway/options.nix
        ./monitoring/options.nix
        # Defaults that need it have a defaultText.
        { _module.args.pkgs = { }; }
      ];
    })
    options
    ;

  oneLine = text: lib.concatStringsSep " " (map lib.trim (lib.splitString "\n" (lib.trim text)));
  cell = text: lib.escape [ "|" ] (oneLine text);
  value = it: if it._type == "literalMD" then it.text else "`${it.text}`";

  service = option: lib.elemAt option.loc 1;
  prefix = option: "services.${service option}.";

  row =
    option:
    "| ${
      lib.concatMapStringsSep " | " cell [
        "`${lib.removePrefix (prefix option) option.name}`"
        option.type
        (if option ? default then value option.default else "required")
        (
          oneLine option.description
          + lib.optionalString (option ? example) " Example: ${value option.example}."
        )
      ]
    } |\n";

  shown = lib.filter (option: option.visible && !option.internal) (
    lib.optionAttrSetToDocList options.services
  );
  services = lib.groupBy service shown;
  groups = lib.groupBy (
    option: if lib.length option.loc > 3 then lib.elemAt option.loc 2 else "general"
  ) services.brood;

  titleOf =
    name:
    if name == "codeInterpreter" then
      "Code interpreter"
    else if lib.stringLength name == 3 then
      lib.toUpper name
    else
      lib.toSentenceCase name;

  section = title: group: ''

    ## ${title}

    | `${prefix (lib.head group)}` | type | default | meaning |
    |---|---|---|---|
    ${lib.removeSuffix "\n" (lib.concatMapStrings row group)}
  '';
in
''
  # NixOS options

  `nixosModules.default` has every option on this page except those under Appliance, Gateway and Monitoring. Those come
  with `nixosModules.appliance`, `nixosModules.gateway` and `nixosModules.monitoring`. The reference for the
  [configuration file](configuration.md) gives the daemon's defaults. This page is generated from the modules:

  ```sh
  nix eval --raw .#lib.optionsMarkdown >docs/reference/options.md
  ```
''
+ section "General" groups.general
+ lib.concatMapAttrsStringSep "" (name: section (titleOf name)) (
  removeAttrs groups [ "general" ]
)
+ section "Gateway" services.brood-gateway
+ section "Monitoring" services.brood-monitoring
