"""The library under the commands. docs/architecture.md gives its layers."""
