"""One file for each format that a model, a draft or an adapter is stored in."""
