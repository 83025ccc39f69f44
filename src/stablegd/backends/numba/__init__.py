"""The compiled training kernel of the two-layer network. See docs/architecture.md."""
