"""Programs for what only a new process can show. Each prints its figures as JSON."""
