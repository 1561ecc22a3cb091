from ace_fleet.commands.simulate import simulate  # noqa
