"""What a run tells its user: progress, the JSON report, and tables for the terminal."""
