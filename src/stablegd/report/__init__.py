"""What the reports share: their wording, their look and their output folder."""
