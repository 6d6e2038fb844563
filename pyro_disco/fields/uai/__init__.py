"""The model and evidence files of the UAI inference competitions."""
