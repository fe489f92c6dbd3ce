"""Commands that reproduce the published figures. results/ holds their CSV files."""
