"""Named prompt formats and system texts, as TOML data."""
