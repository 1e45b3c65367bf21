"""Studies over many seeds, each a nox session. They write scores only, under runs/studies."""
