"""Job templates for launchd, shipped as package data."""
