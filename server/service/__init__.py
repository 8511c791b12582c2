"""A real server's process: its settings, state, gateway and SuperLink."""
