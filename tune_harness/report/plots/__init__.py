"""The report's charts, drawn with matplotlib. Each function returns no chart if its data is absent."""
