"""What backends share. Nothing here knows a backend by name."""
