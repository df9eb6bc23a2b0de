"""What every task is made of: its record, what it prepares for export, and the session that runs it."""
