"""What only other tools' runs need: their folders, records and configs."""
