"""fastev inside other frameworks: `fastev.integrations.keras` and `.lightning`."""
