# Renders the daemon's configuration without a build, so that evaluation alone can read it. Nulls are
# left out. Each member of `tables.KIND` becomes a table [KIND.NAME].
lib: settings: tables:

let
  # Strings, numbers, booleans and lists of them are the same in JSON, except that TOML forbids a bare DEL.
  literal =
    value:
    lib.replaceStrings [ (builtins.fromJSON ''"\u007f"'') ] [ "\\u007f" ] (builtins.toJSON value);

  present = lib.filterAttrs (_: value: value != null && (lib.isAttrs value -> present value != { }));

  render =
    value:
    if lib.isAttrs value then
      "{ ${
        lib.concatMapAttrsStringSep ", " (name: it: "${literal name} = ${literal it}") (present value)
      } }"
    else
      literal value;

  lines =
    keys: lib.concatMapAttrsStringSep "" (key: value: "${key} = ${render value}\n") (present keys);

  # Dotted keys, since nothing can be added to an inline table.
  registries = lib.concatMapAttrsStringSep "" (
    host: keys: lines (lib.mapAttrs' (key: lib.nameValuePair "registries.${literal host}.${key}") keys)
  ) settings.registries;

  table = header: keys: "\n[${header}]\n${lines keys}";
in
lines (
  removeAttrs settings [
    "fleet"
    "registries"
  ]
)
# Left out, it would be the daemon's default, which names a file that NixOS does not have.
+ lib.optionalString (settings.kernels == { }) "kernels = {}\n"
+ registries
+ lib.optionalString (settings.fleet != { }) (table "fleet" settings.fleet)
+ lib.concatMapAttrsStringSep "" (
  kind: lib.concatMapAttrsStringSep "" (name: table "${kind}.${literal name}")
) tables
