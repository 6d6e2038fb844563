"""Tell the user whether a run can be used, and what to try if not."""
