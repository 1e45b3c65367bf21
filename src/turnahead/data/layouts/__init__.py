"""The layouts of goal files. Each reader gives records, and none falls back on another."""
