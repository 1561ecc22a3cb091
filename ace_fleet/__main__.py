"""`python -m ace_fleet` is the `ace-fleet` command."""

from ace_fleet.cli import main

main(prog_name="ace-fleet")
