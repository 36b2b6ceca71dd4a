"""The kubectl plugin. Its commands are also subcommands of `specfleet`."""
