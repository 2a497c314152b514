"""Keeping results/ a function of the records in it. `make results` runs this package."""
