"""Goals, item sets and downloads."""
