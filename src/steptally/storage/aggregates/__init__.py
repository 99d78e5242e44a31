"""`observe`, `count` and `timer`. Only `arrays.py` and `quantiles.py` need numpy."""
