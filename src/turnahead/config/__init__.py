"""Settings, profiles, and what enters a result's key."""
