"""The stored formats. Nothing here imports torch, so reports start quickly."""
