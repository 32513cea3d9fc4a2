"""Reading the first-boot settings. docs/reference/settings.md describes them."""
