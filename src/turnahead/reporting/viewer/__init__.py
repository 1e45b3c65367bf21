"""Private pages with a run's conversations. They need no server, and model text in them stays text."""
