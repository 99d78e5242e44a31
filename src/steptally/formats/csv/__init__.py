"""CSV and other tables of text."""
