"""One module for each format. `locate.open_source` picks among them."""
