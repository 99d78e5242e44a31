"""`observe`, `count` and `timer`. Single numbers without options need no numpy."""
