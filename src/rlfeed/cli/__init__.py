"""The `rlfeed` command: arguments and printing only. Commands import what they need, so `--help` is quick."""
