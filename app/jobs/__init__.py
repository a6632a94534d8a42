"""Server work that runs in child processes: conversions, queued jobs, and publishing."""
