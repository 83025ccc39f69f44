"""What a `Run` shows of itself: tables, suspect rows, figures, a report, and its file."""
