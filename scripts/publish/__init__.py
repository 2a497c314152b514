"""Rebuild everything in results/ from the records in it. `make results` runs this package."""
