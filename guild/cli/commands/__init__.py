"""The subcommands of `guild`. Each is a plain function, and `guild.cli.app` lists them."""
