# Each rung, from a request to the result of `true`. For other budgets:
#   checks.x86_64-linux.nixos-boot-time.extend { modules = [ { budgetMs.cold = 300; } ]; }
{ config, lib, ... }:

{
  # The defaults are meant for nested KVM on a shared builder. They come from no measurement.
  options.budgetMs =
    lib.mapAttrs
      (
        rung: default:
        lib.mkOption {
          type = lib.types.numbers.positive;
          inherit default;
          description = "The most that the median may be on the rung ${rung}, in milliseconds.";
        }
      )
      {
        hot = 50;
        parked = 75;
        restore = 250;
        cold = 2000;
      };

  config = {
    nodes.machine = ../machine.nix;

    steps = ''
      boot(machine)
      host = Host(machine.succeed)
      # It exits with 1 for a missed target. Those are set on another clock than this one.
      host.sh("brood-with-base brood-bench --only warm,cold --json /tmp/ladder.json >&2 || [ $? = 1 ]")
      machine.copy_from_machine("/tmp/ladder.json")

      figures = json.loads(host.sh("cat /tmp/ladder.json"))
      over = [
          f"{rung} took {figures[rung]['brood']} ms, and its budget is {budget}"
          for rung, budget in ${builtins.toJSON config.budgetMs}.items()
          if figures[rung]["brood"] > budget
      ]
      assert not over, "; ".join(over)
    '';
  };
}
