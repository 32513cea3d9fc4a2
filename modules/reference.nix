# docs/options.md, from the modules' own declarations.
lib:

let
  inherit
    (lib.evalModules {
      modules = [
        ./appliance/options.nix
        ./brood/options.nix
        # Defaults that need it have a defaultText.
        { _module.args.pkgs = { }; }
      ];
    })
    options
    ;

  oneLine = text: lib.concatStringsSep " " (map lib.trim (lib.splitString "\n" (lib.trim text)));
  cell = text: lib.escape [ "|" ] (oneLine text);
  value = it: if it._type == "literalMD" then it.text else "`${it.text}`";

  row =
    option:
    "| ${
      lib.concatMapStringsSep " | " cell [
        "`${lib.removePrefix "services.brood." option.name}`"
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
  groups = lib.groupBy (
    option: if lib.length option.loc > 3 then lib.elemAt option.loc 2 else "general"
  ) shown;

  section = title: group: ''

    ## ${title}

    | `services.brood.` | type | default | |
    |---|---|---|---|
    ${lib.removeSuffix "\n" (lib.concatMapStrings row group)}
  '';
in
''
  # NixOS options

  `nixosModules.default` has all but the appliance's, which come with `nixosModules.appliance`.
  [Configuration](configuration.md) gives the daemon's defaults. This page is generated from the modules:

  ```sh
  nix eval --raw .#lib.optionsMarkdown >docs/options.md
  ```
''
+ section "General" groups.general
+ lib.concatMapAttrsStringSep "" (
  name: section (if lib.stringLength name == 3 then lib.toUpper name else lib.toSentenceCase name)
) (removeAttrs groups [ "general" ])
