"""The analysis of a search, its advice and its HTML page. Only the page imports matplotlib and torch."""
