"""`Chat` over HTTP, for any OpenAI-style server. No address but the configured ones is ever used."""
