"""The HTTP interface. Each dialect translates to one neutral request and from one stream of events."""
