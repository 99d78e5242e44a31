"""The real writer on a simulated disk and clock, with faults that follow from a seed."""
