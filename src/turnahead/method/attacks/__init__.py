"""The attacks, with their prompts."""
